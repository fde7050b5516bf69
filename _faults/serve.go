package faults

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/internal/retry"
)

const specVariable = "FAULT_RUN_NODE"

// spec tells a process which node it is.
type spec struct {
	ID               nodeID
	Postgres, Broker string
	Mix              map[Road]int
	Unordered        bool
}

// A node says reportDone once it has started, and answers each order with one line.
const (
	orderHoard   = "hoard"   // Take every connection of the pool.
	orderRelease = "release" // Give them back.
	orderMeasure = "measure" // Answer with bytes of heap, and goroutines.

	reportDone = "done"
	reportDial = "dial" // Said unasked, for each attempt to connect to Postgres.
)

const poolSize = 8

// ServeIfNode returns at once, unless [Run] started this process as a node. Then
// it does that node's work and exits.
func ServeIfNode() {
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

// app is the application that a node runs.
type app struct {
	spec
	pool *pgxpool.Pool
	// notes is for writes that must outlast a handler's rollback.
	notes  *pgxpool.Pool
	logger watermill.LoggerAdapter
	tasks  *errgroup.Group
}

func serve(encoded string) (err error) {
	a := &app{logger: watermill.NewSlogLogger(slog.New(slog.NewTextHandler(os.Stderr, nil)))}
	if err := json.Unmarshal([]byte(encoded), &a.spec); err != nil {
		return err
	}
	if a.pool, err = a.connect(); err != nil {
		return err
	}
	if a.notes, err = a.connect(); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	a.tasks, ctx = errgroup.WithContext(ctx)
	// The process ends without waiting for this, which may be blocked in a read.
	go func() {
		a.obey(ctx)
		stop()
		time.Sleep(patience)
		panic("the node has not shut down")
	}()

	start := map[role]func(context.Context) error{producer: a.produce, forwarder: a.forward, consumer: a.consume, runner: a.runIntents}
	if err := start[a.ID.Role](ctx); err != nil {
		return err
	}
	fmt.Println(reportDone)
	return a.tasks.Wait()
}

func (a *app) connect() (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(a.Postgres)
	if err != nil {
		return nil, err
	}
	config.MaxConns = poolSize
	config.ConnConfig.RuntimeParams["application_name"] = a.ID.String()
	config.BeforeConnect = func(context.Context, *pgx.ConnConfig) error {
		fmt.Println(reportDial)
		return nil
	}
	return pgxpool.NewWithConfig(context.Background(), config)
}

// obey carries out the supervisor's orders until there are no more.
func (a *app) obey(ctx context.Context) {
	var hoard []*pgxpool.Conn
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		reply := reportDone
		switch orders.Text() {
		case orderHoard:
			for len(hoard) < poolSize && ctx.Err() == nil {
				if conn, err := a.pool.Acquire(ctx); err == nil {
					hoard = append(hoard, conn)
				} else {
					retry.Sleep(ctx, retryDelay)
				}
			}
		case orderRelease:
			for _, conn := range hoard {
				conn.Release()
			}
			hoard = nil
		case orderMeasure:
			var memory runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&memory)
			reply = fmt.Sprint(memory.HeapAlloc, runtime.NumGoroutine())
		}
		fmt.Println(reply)
	}
}
