// Command faults makes the full fault run, and exits with 0 only if every promise held.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"time"

	faults "github.com/pgmill/pgmill/_faults"
)

func main() {
	faults.ServeIfReplica()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	config := faults.Config{Progress: os.Stdout}
	flag.Uint64Var(&config.Seed, "seed", 1, "seed of the schedule of faults")
	flag.IntVar(&config.Messages, "messages", 1_000_000, "least number of messages to commit")
	flag.IntVar(&config.Faults, "faults", 320, "number of faults")
	flag.IntVar(&config.Rounds, "rounds", 8, "number of rounds, each of which ends with a check")
	flag.IntVar(&config.Rate, "rate", 2400, "most messages to publish in a second")
	flag.DurationVar(&config.Lease, "lease", 2*time.Second, "lease of messages and commands; a busy machine needs more")
	flag.DurationVar(&config.LongFault, "long", 35*time.Second, "length of the few long faults, or 0 for none")
	flag.Parse()

	logs, err := os.CreateTemp("", "pgmill-faults-*.log")
	if err != nil {
		return err
	}
	defer logs.Close()
	config.Logs = logs
	fmt.Println("The replicas log to", logs.Name())

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	report, err := faults.Run(ctx, config)
	if report == nil {
		return err
	}
	fmt.Printf("\n%s\n", report)
	return errors.Join(err, report.Err())
}
