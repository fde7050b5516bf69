package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/_examples/shop/fulfilment"
	"github.com/pgmill/pgmill/_examples/shop/payments"
	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/_examples/shop/service"
	"github.com/pgmill/pgmill/_examples/shop/storefront"
	"github.com/pgmill/pgmill/transport"
)

const allServices = "all"

// runServices is one process of the shop. DATABASE_URL names its database, and
// PGMILL_* variables override service/shop.yaml.
func runServices(ctx context.Context, flags *flag.FlagSet) error {
	name := flags.String("service", allServices, "storefront, fulfilment, payments or "+allServices)
	listen := flags.String("listen", "127.0.0.1:0", "the address to serve HTTP on")
	attached := flags.Bool("attached", false, "stop when standard input ends, and so never outlive the parent")
	if err := parse(flags); err != nil {
		return err
	}
	config, err := service.Config()
	if err != nil {
		return err
	}
	config.Service = *name
	if config.Transport == transport.Local && *name != allServices {
		return errors.New("the local transport reaches only its own process; use -service " + allServices)
	}
	if *name == allServices {
		config.PGMQ.Publisher.Queues = nil // One process reads one queue.
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if *attached {
		go func() { // It ends with the process, since a read of standard input cannot be cancelled.
			_, _ = io.Copy(io.Discard, os.Stdin)
			stop()
		}()
	}

	database := os.Getenv("DATABASE_URL")
	if database == "" {
		return errors.New("set DATABASE_URL, or let shop serve start a server")
	}
	pool, err := pgxpool.New(ctx, database)
	if err != nil {
		return err
	}
	defer pool.Close()
	cards, err := provider.Open(ctx, database)
	if err != nil {
		return err
	}
	defer cards.Close()

	services := slices.DeleteFunc(
		[]service.Service{storefront.Service, fulfilment.Service, payments.Service(cards)},
		func(s service.Service) bool { return *name != allServices && *name != s.Name })
	if len(services) == 0 {
		return fmt.Errorf("there is no service %q", *name)
	}
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})).With("service", *name)
	return service.Run(ctx, pool, config, watermill.NewSlogLogger(logger), *listen, services...)
}
