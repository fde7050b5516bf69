// Command bench measures pgmill beside its peers, on one real Postgres and one
// real RabbitMQ. docs/performance.md describes the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/pgmill/pgmill/internal/testenv"
)

// bench is one run of the program.
type bench struct {
	ctx      context.Context
	postgres *testenv.Postgres
	rabbit   *testenv.RabbitMQ
	shape    shape
	rounds   int
	scale    float64
	peers    string
	profile  string
	costs    bool
}

func main() {
	b := &bench{}
	only := flag.String("only", "", "the rows to run, with commas between; by default all but width and soak")
	flag.IntVar(&b.rounds, "rounds", 3, "rounds to take the median of")
	flag.Float64Var(&b.scale, "scale", 1, "multiplies the number of messages")
	flag.IntVar(&b.shape.body, "body", 256, "bytes in a message's body")
	flag.IntVar(&b.shape.keys, "keys", 1000, "number of keys; 0 for none")
	flag.DurationVar(&b.shape.delay, "delay", 0, "added to each round trip to Postgres")
	flag.StringVar(&b.peers, "peers", "", "the peers to run, with commas between; by default all")
	flag.StringVar(&b.profile, "cpuprofile", "", "file for a profile of pgmill's last trial")
	flag.BoolVar(&b.costs, "costs", false, "print what a message costs in each trial: WAL bytes, and this program's CPU time")
	flag.Parse()
	if err := b.run(*only); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func (b *bench) run(only string) (err error) {
	chosen, err := choose(only)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	b.ctx = ctx
	if b.postgres, err = testenv.StartPostgres(ctx); err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, b.postgres.Close()); b.rabbit != nil {
			err = errors.Join(err, b.rabbit.Close())
		}
	}()
	for _, r := range chosen {
		if err := r.run(b, r.name); err != nil {
			return fmt.Errorf("%s: %w", r.name, err)
		}
	}
	return nil
}

func choose(only string) (chosen []row, err error) {
	if only == "" {
		return slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return slices.Contains(onRequest, r.name) }), nil
	}
	var names []string
	for _, r := range rows {
		names = append(names, r.name)
	}
	for name := range strings.SplitSeq(only, ",") {
		i := slices.Index(names, name)
		if i < 0 {
			return nil, fmt.Errorf("no row is called %q; choose from %s", name, strings.Join(names, ", "))
		}
		chosen = append(chosen, rows[i])
	}
	return chosen, nil
}
