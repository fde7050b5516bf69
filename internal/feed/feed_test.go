package feed_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
)

// task is a row of the simplest table that a feed can read.
type task struct {
	together bool
	at       time.Time
	note     string
}

var tasks = feed.Table{
	Name: "tasks", ID: "id", Key: "key", Pending: "true", Due: "due", Holds: "claims > 0", Claims: "claims", Created: "created",
	Paused: "exists (select from pause)", Size: "1", Claim: "due = {{until}}, claims = claims + 1", Extend: "due = {{until}}",
	Columns: "together, created",
}

const batchSize = 20

func withTasks(t *testing.T, tune ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	pool := testenv.Connect(t, testenv.BareURL(t), tune...)
	exec(t, pool, `create table pause (); create table tasks (id bigserial primary key, key text, together bool default false,
		created timestamptz default now(), due timestamptz default now(), claims int default 0)`)
	return pool
}

// runTasks passes each take to work, and then deletes its rows.
func runTasks(t *testing.T, pool *pgxpool.Pool, workers int, work func([]*feed.Job[task])) *testenv.Recorder {
	side, watcher, log := sidepool.Open(pool), wake.Watch(pool, tasks.Name, tasks.ID), testenv.Logger(t)
	f := feed.New(feed.Config[task]{
		DB: side, Table: tasks, Workers: workers, MaxRows: 1000, MaxBytes: 1 << 20,
		Horizon: time.Millisecond, Lease: longLease, CloseTimeout: time.Minute, Logger: log,
		Fields:   func(v *task, dest []any) []any { return append(dest, &v.together, &v.at) },
		Load:     func(*feed.Job[task]) int { return 1 },
		Together: func(j *feed.Job[task]) bool { return j.Value.together },
		WithClaim: func(b *pgx.Batch) func(*feed.Job[task]) {
			var claimed int
			b.Queue(`select count(*) from tasks where claims > 0`).QueryRow(sidepool.Into(&claimed))
			return func(j *feed.Job[task]) { j.Value.note = fmt.Sprint(claimed, " claimed") }
		},
		Settle: func(ctx context.Context, jobs []*feed.Job[task]) (bool, error) {
			b := sidepool.NewBatch()
			for _, j := range jobs {
				query := `update tasks set due = now() where `
				if j.Outcome == feed.Done {
					query = `delete from tasks where `
				}
				feed.Group[task]{j}.Queue(b, query+tasks.Fence())
			}
			return true, side.Send(ctx, b)
		},
	})
	var running sync.WaitGroup
	t.Cleanup(func() {
		running.Wait()
		watcher.Close()
		side.Close()
	})
	running.Go(func() {
		f.Run(t.Context(), watcher, batchSize, func(w *feed.Work[task]) {
			work(w.Jobs)
			for _, j := range w.Jobs {
				j.Outcome = feed.Done
			}
		})
	})
	return log
}

func awaitNoTasks(t *testing.T, pool *pgxpool.Pool) {
	t.Helper()
	await(t, pool, `not exists (select from tasks)`)
}

func TestLoneJobStartsAndSeesWhatFollowedItsClaimInEveryQueryMode(t *testing.T) {
	t.Parallel()
	for mode := pgx.QueryExecModeCacheStatement; mode <= pgx.QueryExecModeSimpleProtocol; mode++ {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			pool := withTasks(t, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
			notes := make(chan string, 1)
			runTasks(t, pool, 1, func(jobs []*feed.Job[task]) { notes <- jobs[0].Value.note })
			exec(t, pool, `insert into tasks (together) values (true)`)
			assert.Equal(t, "1 claimed", receive(t, notes))
			awaitNoTasks(t, pool)
		})
	}
}

func TestBacklogIsBatchedHoweverSlowABatchIs(t *testing.T) {
	t.Parallel()
	for _, key := range []string{`'one'`, `n % 3`, `null`} {
		t.Run(key, func(t *testing.T) {
			t.Parallel()
			pool := withTasks(t)
			exec(t, pool, `insert into tasks (together, key) select true, `+key+` from generate_series(1, 200) n`)
			var largest, hoarded atomic.Int64
			runTasks(t, pool, 1, func(jobs []*feed.Job[task]) {
				time.Sleep(50 * time.Millisecond) // Far beyond the horizon.
				var leased int64
				assert.NoError(t, pool.QueryRow(t.Context(), `select count(*) from tasks where due > now() and id >= $1`, jobs[0].ID).Scan(&leased))
				largest.Store(max(largest.Load(), int64(len(jobs))))
				hoarded.Store(max(hoarded.Load(), leased))
			})
			awaitNoTasks(t, pool)
			assert.EqualValues(t, batchSize, largest.Load())
			assert.Less(t, hoarded.Load(), int64(100))
		})
	}
}

func TestOtherJobsGoAloneAndEachKeyStaysInOrder(t *testing.T) {
	t.Parallel()
	pool := withTasks(t)
	exec(t, pool, `insert into tasks (together, key) select n % 7 > 0, n % 5 from generate_series(1, 400) n`)
	var mu sync.Mutex
	last, batches := map[int64]int64{}, 0
	runTasks(t, pool, 3, func(jobs []*feed.Job[task]) {
		mu.Lock()
		defer mu.Unlock()
		batches += min(len(jobs)-1, 1)
		for _, j := range jobs {
			assert.True(t, j.Value.together || len(jobs) == 1)
			assert.Less(t, last[j.Key()], j.ID)
			last[j.Key()] = j.ID
		}
	})
	awaitNoTasks(t, pool)
	mu.Lock()
	defer mu.Unlock()
	assert.Positive(t, batches)
}

func TestPauseHandsBackWhatWaitsAndStartsNothing(t *testing.T) {
	t.Parallel()
	pool := withTasks(t)
	// The later jobs wait behind their own key, so nothing but the pause hands them back.
	exec(t, pool, `insert into tasks (together, key) select true, 'k' from generate_series(1, 10)`)
	var started atomic.Int64
	proceed := make(chan struct{})
	runTasks(t, pool, 2, func(jobs []*feed.Job[task]) {
		started.Add(int64(len(jobs)))
		<-proceed
	})
	await(t, pool, `bool_and(due > now()) from tasks`)
	testenv.Eventually(t, "a job has started", func() bool { return started.Load() > 0 })
	exec(t, pool, `insert into pause default values`)
	before := started.Load()
	await(t, pool, fmt.Sprint(`count(*) = `, before, ` from tasks where due > now()`))
	close(proceed)
	await(t, pool, fmt.Sprint(`count(*) = `, 10-before, ` from tasks`))

	exec(t, pool, `insert into tasks default values`)
	wake.Rescan(pool)
	time.Sleep(3 * wake.PollEvery)
	assert.Equal(t, before, started.Load())
	exec(t, pool, `delete from pause`)
	awaitNoTasks(t, pool)
	assert.EqualValues(t, 11, started.Load())
}

func TestUnreadableRowIsReportedAndItsNeighboursRun(t *testing.T) {
	t.Parallel()
	pool := withTasks(t)
	exec(t, pool, `insert into tasks (created) values (now()), ('infinity'), (now())`)
	log := runTasks(t, pool, 3, func([]*feed.Job[task]) {})
	await(t, pool, `array_agg(id) = '{2}' from tasks`)
	testenv.Eventually(t, "it is reported", func() bool { return log.Has("row 2 of tasks") })
}

func TestChangedHintMakesAFeedForgetItsDueTimes(t *testing.T) {
	t.Parallel()
	pool := withTasks(t)
	exec(t, pool, `insert into tasks (due) values (now() + '14 days'), (now())`)
	runTasks(t, pool, 1, func([]*feed.Job[task]) {})
	await(t, pool, `count(*) = 1 from tasks`)
	exec(t, pool, `update tasks set due = now()`)
	wake.NewHinter(pool, tasks.Name).Changed(t.Context(), txctx.ExecOn(pool))
	awaitNoTasks(t, pool)
}

func TestPollReachesEveryOneOfManyTablesBesideABrokenOne(t *testing.T) {
	t.Parallel()
	pool := withTasks(t)
	exec(t, pool, `insert into tasks default values`)
	// Only the last two have a reason to be woken.
	var watchers []*wake.Watcher
	for _, table := range append(slices.Repeat([]string{"tasks"}, 200), "missing") {
		w := wake.Watch(pool, table, "id")
		t.Cleanup(w.Close)
		watchers = append(watchers, w)
	}
	watchers[199].Arm(wake.Position{})
	watchers[200].Arm(wake.Position{})
	for _, w := range watchers[:199] {
		w.Arm(wake.Position{After: 1})
	}
	receive(t, watchers[199].Signals())
	receive(t, watchers[200].Signals())
	for _, w := range watchers[:199] {
		require.Empty(t, w.Signals())
	}
}
