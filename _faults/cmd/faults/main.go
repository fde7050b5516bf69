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
)

func main() {
	faults.ServeIfNode()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	config := faults.Config{Mix: map[faults.Road]int{faults.PGMQ: 80, faults.AMQP: 17, faults.Intents: 3}, Progress: os.Stdout}
	flag.Uint64Var(&config.Seed, "seed", 1, "seed of the schedule of faults")
	flag.IntVar(&config.Messages, "messages", 1_000_000, "least number of messages to commit")
	flag.IntVar(&config.Faults, "faults", 200, "number of faults")
	flag.IntVar(&config.Rounds, "rounds", 10, "number of rounds, each of which ends with a check")
	flag.DurationVar(&config.LongFault, "long", 35*time.Second, "length of the few long faults, or 0 for none")
	flag.Parse()

	logs, err := os.CreateTemp("", "pgmill-faults-*.log")
	if err != nil {
		return err
	}
	defer logs.Close()
	config.Logs = logs
	fmt.Println("The nodes log to", logs.Name())

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	report, err := faults.Run(ctx, config)
	if report == nil {
		return err
	}
	fmt.Printf("\n%s\n", report)
	return errors.Join(err, report.Err())
}
