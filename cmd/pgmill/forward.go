package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

type forwardCmd struct {
	Health  given `placeholder:"HOST:PORT" help:"Serve GET /healthz at this address."`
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
	forwarders, err := openForwarders(ctx, e, log)
	if err != nil {
		return err
	}
	started := []any{"schemas", slices.Sorted(maps.Keys(forwarders)), "transport", e.config.Transport}
	var listener net.Listener
	if c.Health != "" {
		if listener, err = net.Listen("tcp", string(c.Health)); err != nil {
			return err
		}
		started = append(started, "health", "http://"+listener.Addr().String()+healthPath)
	}
	running, ctx := errgroup.WithContext(ctx)
	for _, f := range forwarders {
		running.Go(func() error { return f.Run(ctx) })
	}
	if listener != nil {
		h := &health{forwarders: forwarders, maxLag: time.Duration(c.MaxLag)}
		running.Go(func() error { return h.serve(ctx, listener) })
	}
	log.Info("Forwarding", started...)
	return running.Wait()
}

// openForwarders returns a forwarder by schema. It never goes looking for
// schemas: another service's outbox may be meant for another transport.
func openForwarders(ctx context.Context, e *env, log *slog.Logger) (map[string]*outboxforwarder.Forwarder, error) {
	if err := e.connect(ctx); err != nil {
		return nil, err
	}
	config := e.config
	schemas := []string{cmp.Or(config.Forwarder.Schema, config.Outbox.Schema, pgmill.DefaultSchema)}
	if len(e.flags.Schema) > 0 {
		schemas = e.namedSchemas()
	}
	forwarders := map[string]*outboxforwarder.Forwarder{}
	for _, schema := range schemas {
		config.Forwarder.Schema = schema
		t, err := transport.Open(ctx, e.pool, config, watermill.NewSlogLogger(log.With("schema", schema)))
		if err != nil {
			return nil, err
		}
		e.opened = append(e.opened, t)
		f, err := t.NewForwarder()
		if err != nil {
			return nil, err
		}
		e.opened, forwarders[schema] = append(e.opened, f), f
	}
	return forwarders, nil
}
