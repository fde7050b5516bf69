// Shop is three services that sell, charge and ship, on any of pgmill's
// transports. docs/examples.md describes it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/pgmill/pgmill/_examples/shop/demo"
	"github.com/pgmill/pgmill/transport"
)

const usage = `usage: shop COMMAND [flags]

  demo    start servers and services, drive orders through faults, and check the books
  serve   start servers and services, and leave the shop up to click through
  run     run one service, or all, on servers of your own

shop COMMAND -h lists a command's flags.`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	commands := map[string]func(context.Context, *flag.FlagSet) error{"demo": runDemo, "serve": serve, "run": runService}
	if len(os.Args) < 2 || commands[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, usage)
		os.Exit(2)
	}
	err := commands[os.Args[1]](ctx, flag.NewFlagSet("shop "+os.Args[1], flag.ExitOnError))
	if err != nil && ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "shop:", err)
		os.Exit(1)
	}
}

func parse(flags *flag.FlagSet) error {
	if err := flags.Parse(os.Args[2:]); err != nil || flags.NArg() == 0 {
		return err
	}
	return fmt.Errorf("unexpected argument %q", flags.Arg(0))
}

func transportFlag(flags *flag.FlagSet) *string {
	return flags.String("transport", transport.PGMQQueue, "one of "+strings.Join(transport.Names(), ", "))
}

func runDemo(ctx context.Context, flags *flag.FlagSet) error {
	name := transportFlag(flags)
	orders := flags.Int("orders", 10_000, "how many orders to place")
	if err := parse(flags); err != nil {
		return err
	}
	if *orders < demo.MinOrders {
		return fmt.Errorf("-orders must be at least %d, so that every fault occurs", demo.MinOrders)
	}
	shop, err := demo.Start(ctx, demo.Options{Transport: *name, Out: os.Stdout})
	if err != nil {
		return err
	}
	return errors.Join(shop.Drill(ctx, *orders), shop.Close())
}

func serve(ctx context.Context, flags *flag.FlagSet) error {
	name := transportFlag(flags)
	listen := flags.String("listen", "", "the page's address (default a free port on 127.0.0.1)")
	if err := parse(flags); err != nil {
		return err
	}
	shop, err := demo.Start(ctx, demo.Options{Transport: *name, Listen: *listen, Console: true, Out: os.Stdout, Log: os.Stderr})
	if err != nil {
		return err
	}
	fmt.Printf("\nThe shop is open at %s\nIts console is at %[1]s/console/\nIts database is %s\nCtrl-C stops it and removes its data.\n",
		shop.URL(), shop.Database())
	return errors.Join(shop.Wait(ctx), shop.Close())
}
