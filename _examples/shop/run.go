package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/_examples/shop/demo"
	"github.com/pgmill/pgmill/_examples/shop/fulfilment"
	"github.com/pgmill/pgmill/_examples/shop/payments"
	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/_examples/shop/storefront"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// allServices is one service with the handlers of all three.
const allServices = "all"

// runService is one process of the shop. DATABASE_URL names its database, and
// PGMILL_* variables hold its settings.
func runService(ctx context.Context, flags *flag.FlagSet) error {
	name := flags.String("service", allServices, "storefront, fulfilment, payments or "+allServices)
	listen := flags.String("listen", "127.0.0.1:0", "the address to serve HTTP on")
	withConsole := flags.Bool("console", false, "also serve the console, to browsers on this machine")
	attached := flags.Bool("attached", false, "stop when standard input ends, and so never outlive the parent")
	if err := parse(flags); err != nil {
		return err
	}
	runs := func(part string) bool { return *name == part || *name == allServices }
	if !runs("storefront") && !runs("fulfilment") && !runs("payments") {
		return fmt.Errorf("there is no service %q", *name)
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})).With("process", *name))

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if *attached {
		go func() { // It ends with the process, since a read of standard input cannot be cancelled.
			_, _ = io.Copy(io.Discard, os.Stdin)
			stop()
		}()
	}

	pool, err := openDatabase(ctx)
	if err != nil {
		return err
	}
	defer pool.Close()
	cards, err := provider.Open(ctx, pool.Config())
	if err != nil {
		return err
	}
	defer cards.Close()

	svc, err := service.New(ctx, pool, contracts.All, transport.Config{Service: *name})
	if err != nil {
		return err
	}
	defer svc.Close()
	if svc.Transport().Name() == transport.Local && *name != allServices {
		return errors.New("the local transport reaches only its own service; use -service " + allServices)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /readyz", svc.Health())
	if runs("storefront") {
		storefront.Register(svc, pool, mux)
	}
	if runs("fulfilment") {
		fulfilment.Register(svc)
	}
	if runs("payments") {
		payments.Register(svc, cards)
	}
	if *withConsole {
		if err := mountBackOffice(ctx, mux, pool, cards); err != nil {
			return err
		}
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return svc.Run(ctx) })
	select {
	case <-svc.Running():
		group.Go(func() error { return serveHTTP(ctx, *listen, mux) })
	case <-ctx.Done():
	}
	return group.Wait()
}

// openDatabase creates the shop's tables under a lock, so that processes can start together.
func openDatabase(ctx context.Context) (*pgxpool.Pool, error) {
	url := os.Getenv("DATABASE_URL")
	if url == "" {
		return nil, errors.New("set DATABASE_URL, or let shop serve start a server")
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return nil, err
	}
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `select pg_advisory_xact_lock(hashtext('shop tables'));`+
			storefront.Tables+fulfilment.Tables+payments.Tables+provider.Tables)
		return err
	})
	if err != nil {
		pool.Close()
		return nil, fmt.Errorf("create the tables: %w", err)
	}
	return pool, nil
}

func serveHTTP(ctx context.Context, address string, handler http.Handler) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler: handler, ReadHeaderTimeout: 10 * time.Second,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	fmt.Println(demo.ReadyPrefix + "http://" + listener.Addr().String())
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
