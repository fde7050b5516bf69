package faults

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/service"
)

const specVariable = "FAULT_RUN_REPLICA"

// spec tells a process which replica it is.
type spec struct {
	Name, Postgres, Broker string
	// Pooled says that Postgres is behind PgBouncer.
	Pooled   bool
	Release  release
	Services []serviceName
	Rate     int
	Lease    time.Duration
}

// A replica says reportDone once it has started. It answers each order with its
// bytes of heap and its number of goroutines.
const (
	orderMeasure = "measure"
	orderHoard   = "hoard %d" // First hold the pool's connections for so many nanoseconds.

	reportDone = "done"
	reportDial = "dial" // Said unasked, for each attempt to connect to Postgres.
)

// ServeIfReplica returns at once, unless [Run] started this process as a replica.
// Then it does that replica's work and exits.
func ServeIfReplica() {
	encoded := os.Getenv(specVariable)
	if encoded == "" {
		return
	}
	if err := serve(encoded); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// app is the application that a replica runs.
type app struct {
	spec
	// All services share pool. outside is for writes that are no part of a handler's transaction.
	pool, outside *pgxpool.Pool
	services      map[serviceName]*service.Service
}

func serve(encoded string) (err error) {
	a := &app{services: map[serviceName]*service.Service{}}
	if err := json.Unmarshal([]byte(encoded), &a.spec); err != nil {
		return err
	}
	// pgmill replaces sessions that a fault left read-only, but not those of a pool that it does not know.
	if a.outside, err = a.connect(2, 2*a.Lease); err != nil {
		return err
	}
	if a.pool, err = a.connect(16, time.Hour); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	tasks, ctx := errgroup.WithContext(ctx)
	// The process ends without waiting for this, which may be blocked in a read.
	go func() {
		a.obey(ctx)
		stop()
		time.Sleep(patience)
		panic("the replica has not shut down")
	}()

	for _, name := range a.Services {
		svc, err := a.newService(ctx, name)
		if err != nil {
			return err
		}
		a.services[name] = svc
		tasks.Go(func() error {
			if err := svc.Run(ctx); err != nil || ctx.Err() != nil {
				return err
			}
			return errors.New("a service stopped by itself")
		})
	}
	for _, svc := range a.services {
		select {
		case <-svc.Running():
		case <-ctx.Done():
			return tasks.Wait()
		}
	}
	for range writersPerReplica {
		tasks.Go(func() error { return repeat(ctx, a.write) })
	}
	tasks.Go(func() error { return repeat(ctx, a.setTimers) })
	fmt.Println(reportDone)
	return tasks.Wait()
}

func (a *app) connect(size int32, lifetime time.Duration) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(a.Postgres)
	if err != nil {
		return nil, err
	}
	config.MaxConns, config.MaxConnLifetime = size, lifetime
	config.ConnConfig.RuntimeParams["application_name"] = a.Name
	if a.Pooled {
		config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	}
	config.BeforeConnect = func(context.Context, *pgx.ConnConfig) error {
		fmt.Println(reportDial)
		return nil
	}
	return pgxpool.NewWithConfig(context.Background(), config)
}

// obey carries out the supervisor's orders until there are no more.
func (a *app) obey(ctx context.Context) {
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		var length time.Duration
		if _, err := fmt.Sscanf(orders.Text(), orderHoard, &length); err == nil {
			a.hoard(ctx, length)
		}
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		fmt.Println(memory.HeapAlloc, runtime.NumGoroutine())
	}
}

func (a *app) hoard(ctx context.Context, length time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, length)
	defer cancel()
	for ctx.Err() == nil {
		if conn, err := a.pool.Acquire(ctx); err == nil {
			defer conn.Release()
		} else {
			retry.Sleep(ctx, retryDelay)
		}
	}
}
