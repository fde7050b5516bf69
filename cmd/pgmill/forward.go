package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

type forwardCmd struct {
	Health  given `placeholder:"HOST:PORT" help:"Serve /healthz, and /metrics for Prometheus, at this address."`
	MaxLag  age   `default:"1m" placeholder:"AGE" help:"Be unhealthy once a row has been due for this long (${default})."`
	Verbose bool  `short:"v" help:"Log debug lines too."`
}

func (c forwardCmd) Run(ctx context.Context, e *env) error {
	if e.config.Transport == transport.Local {
		return usage("the local transport's handlers are in the application, so only it can forward; choose another transport")
	}
	log := c.logger(e)
	err := c.forward(ctx, e, log)
	if ctx.Err() != nil && (err == nil || errors.Is(err, context.Canceled)) {
		log.Info("Stopped")
		return nil
	}
	return err
}

func (c forwardCmd) logger(e *env) *slog.Logger {
	options := &slog.HandlerOptions{}
	if c.Verbose {
		options.Level = slog.LevelDebug
	}
	if e.json {
		return slog.New(slog.NewJSONHandler(e.log, options))
	}
	return slog.New(slog.NewTextHandler(e.log, options))
}

func (c forwardCmd) forward(ctx context.Context, e *env, log *slog.Logger) error {
	if err := e.connect(ctx); err != nil {
		return err
	}
	// It never goes looking for schemas: another service's outbox may be meant for another transport.
	schemas := []string{cmp.Or(e.config.Forwarder.Schema, e.config.Outbox.Schema, pgmill.DefaultSchema)}
	if len(e.flags.Schema) > 0 {
		schemas = e.namedSchemas()
	}
	started := []any{"schemas", schemas, "transport", e.config.Transport}
	var jobs []func(context.Context) error
	// This comes first, since instruments belong to the meter provider of their time.
	if c.Health != "" {
		h, err := listen(ctx, e, string(c.Health), schemas, time.Duration(c.MaxLag))
		if err != nil {
			return err
		}
		jobs, started = append(jobs, h.serve), append(started, "health", "http://"+h.listener.Addr().String()+healthPath)
	}
	for _, schema := range schemas {
		f, err := openForwarder(ctx, e, schema, log)
		if err != nil {
			return err
		}
		jobs = append(jobs, f.Run)
	}
	running, ctx := errgroup.WithContext(ctx)
	for _, job := range jobs {
		running.Go(func() error { return job(ctx) })
	}
	log.Info("Forwarding", started...)
	return running.Wait()
}

func openForwarder(ctx context.Context, e *env, schema string, log *slog.Logger) (*outboxforwarder.Forwarder, error) {
	config := e.config
	config.Forwarder.Schema = schema
	t, err := transport.Open(ctx, e.pool, config, watermill.NewSlogLogger(log.With("schema", schema)))
	if err != nil {
		return nil, err
	}
	e.opened = append(e.opened, t)
	f, err := t.NewForwarder()
	if err == nil {
		e.opened = append(e.opened, f)
	}
	return f, err
}
