package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
)

const (
	trialTimeout = 3 * time.Minute
	// topic is a plain name, so that it is also every peer's queue.
	topic = "bench"
)

var quiet = watermill.NopLogger{}

// trial is one side's turn, in a database of its own.
type trial struct {
	*bench
	workload
	ctx      context.Context
	fail     context.CancelCauseFunc
	url      string
	admin    *pgxpool.Pool // For set-up and checks.
	side     string
	result   float64
	cleanUps []func()
}

// play returns the trial's result: a rate, unless the side says otherwise.
func (b *bench) play(s side, sh shape) (float64, error) { return b.playWithin(trialTimeout, s, sh) }

func (b *bench) playWithin(timeout time.Duration, s side, sh shape) (float64, error) {
	t := &trial{bench: b, side: s.name}
	t.workload = newWorkload(max(int(float64(s.messages)*b.scale), 1), sh)
	ctx, cancel := context.WithTimeout(b.ctx, timeout)
	defer cancel()
	t.ctx, t.fail = context.WithCancelCause(ctx)
	var done sync.WaitGroup
	done.Go(func() {
		defer func() {
			for _, cleanUp := range slices.Backward(t.cleanUps) {
				cleanUp()
			}
		}()
		t.setUp()
		s.play(t)
	})
	done.Wait()
	return t.result, context.Cause(t.ctx)
}

func (t *trial) setUp() {
	t.url = must(t.postgres.CreateDatabase(t.ctx))(t)
	t.admin = t.pool(4)
	server := t.admin.Config().ConnConfig
	t.cleanUps = slices.Insert(t.cleanUps, 0, func() { dropDatabase(server) })
	t.check(pgmill.Migrate(t.ctx, t.admin))
	t.exec(`create table orders (id text primary key, note text not null);
		create table effects (id text not null, note text not null)`)
	if t.delay > 0 {
		proxy := must(testenv.StartProxy(t.url))(t)
		t.closeLater(proxy)
		proxy.SetDelay(t.delay)
		t.url = proxy.URL()
	}
}

// dropDatabase keeps one trial's vacuum and checkpoint out of the next.
func dropDatabase(config *pgx.ConnConfig) {
	ctx, name := context.Background(), config.Database
	config.Database = "postgres"
	if conn, err := pgx.ConnectConfig(ctx, config); err == nil {
		_, _ = conn.Exec(ctx, `drop database `+pgx.Identifier{name}.Sanitize()+` with (force)`)
		_ = conn.Close(ctx)
	}
}

// check ends the trial, and the calling goroutine, on an error.
func (t *trial) check(err error) {
	if err != nil {
		t.fail(err)
		runtime.Goexit()
	}
}

func must[T any](value T, err error) func(*trial) T {
	return func(t *trial) T {
		t.check(err)
		return value
	}
}

func (t *trial) later(cleanUp func()) { t.cleanUps = append(t.cleanUps, cleanUp) }

func (t *trial) closeLater(c interface{ Close() error }) {
	t.later(func() {
		if err := c.Close(); err != nil {
			t.fail(err)
		}
	})
}

// background runs until the trial ends.
func (t *trial) background(run func(ctx context.Context) error) {
	ctx, cancel := context.WithCancel(t.ctx)
	var done sync.WaitGroup
	done.Go(func() {
		if err := run(ctx); ctx.Err() == nil {
			t.check(err)
		}
	})
	t.later(func() {
		cancel()
		done.Wait()
	})
}

// pool returns a pool whose connections are all open, as in a running service.
func (t *trial) pool(size int32, tune ...func(*pgxpool.Config)) *pgxpool.Pool {
	config := must(pgxpool.ParseConfig(t.url))(t)
	config.MaxConns = size
	for _, change := range tune {
		change(config)
	}
	pool := must(pgxpool.NewWithConfig(t.ctx, config))(t)
	t.later(pool.Close)
	for range size {
		defer must(pool.Acquire(t.ctx))(t).Release()
	}
	return pool
}

func (t *trial) sqlDB(size int32) *sql.DB {
	db := stdlib.OpenDB(*must(pgx.ParseConfig(t.url))(t))
	t.closeLater(db)
	db.SetMaxOpenConns(int(size))
	db.SetMaxIdleConns(int(size))
	for range size {
		conn := must(db.Conn(t.ctx))(t)
		defer func() { t.check(conn.Close()) }()
	}
	return db
}

func (t *trial) amqpURL() string {
	if t.rabbit == nil {
		t.rabbit = must(testenv.StartRabbitMQ(t.bench.ctx))(t)
	}
	return t.rabbit.URL()
}

func (t *trial) exec(query string) { must(t.admin.Exec(t.ctx, query))(t) }

func (t *trial) count(query string) (n int) {
	t.check(t.admin.QueryRow(t.ctx, query).Scan(&n))
	return n
}

// expect fails the trial unless a query counts every message.
func (t *trial) expect(query string) {
	if n := t.count(query); n != t.n {
		t.check(fmt.Errorf("%s gives %d, not %d", query, n, t.n))
	}
}

// expectEffects checks that each message left one row.
func (t *trial) expectEffects() {
	t.expect(`select count(*) from effects`)
	t.expect(`select count(distinct id) from effects`)
}

// until polls a condition in SQL, seldom enough to take little from what is timed.
func (t *trial) until(condition string) {
	for t.count(`select (`+condition+`)::int`) == 0 {
		time.Sleep(10 * time.Millisecond)
	}
}

// timed sets the result to the rate at which work deals with the messages.
func (t *trial) timed(work func()) {
	t.exec(`checkpoint`)
	runtime.GC()
	t.clocked(work)
}

// clocked is timed for work that has begun, and cannot wait for a checkpoint.
func (t *trial) clocked(work func()) {
	if t.profile != "" && t.side == "pgmill" {
		file := must(os.Create(t.profile))(t)
		t.closeLater(file)
		t.check(pprof.StartCPUProfile(file))
		defer pprof.StopCPUProfile()
	}
	if t.costs {
		defer t.measureCosts()()
	}
	began := time.Now()
	work()
	t.result = float64(t.n) / time.Since(began).Seconds()
}

// spread calls do for each of n indexes, on some goroutines.
func (t *trial) spread(goroutines, n int, do func(i int) error) {
	var next atomic.Int64
	var all sync.WaitGroup
	for range goroutines {
		all.Go(func() {
			for i := int(next.Add(1)) - 1; i < n && t.ctx.Err() == nil; i = int(next.Add(1)) - 1 {
				t.check(do(i))
			}
		})
	}
	all.Wait()
	t.check(t.ctx.Err())
}

// route runs a Watermill router with one handler on each subscriber.
func (t *trial) route(handle message.NoPublishHandlerFunc, middleware []message.HandlerMiddleware, subs ...message.Subscriber) {
	router := must(message.NewRouter(message.RouterConfig{}, quiet))(t)
	router.AddMiddleware(middleware...)
	for i, sub := range subs {
		router.AddConsumerHandler(fmt.Sprint("handler-", i), topic, sub, handle)
	}
	t.background(router.Run)
	t.await(router.Running())
}

func (t *trial) await(done <-chan struct{}) {
	select {
	case <-done:
	case <-t.ctx.Done():
		t.check(errors.New("gave up waiting"))
	}
}
