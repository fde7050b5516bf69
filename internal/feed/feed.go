package feed

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/backlog"
	"github.com/pgmill/pgmill/internal/keyed"
	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
)

// Config says what a feed reads and how much of it at once.
type Config[T any] struct {
	DB    *sidepool.Pool
	Table Table
	// Fields appends the scan targets for Table.Columns.
	Fields func(value *T, dest []any) []any
	// WithClaim, if set, queues a statement to follow each claim in its round
	// trip. The function that it returns is given each job before Load is.
	WithClaim func(b *pgx.Batch) (apply func(*Job[T]))
	// Load finishes reading a claimed row and returns the bytes it occupies.
	Load func(*Job[T]) int
	// Together, if set, says which jobs a worker gets in batches, however long a
	// batch takes. It gets the others one at a time. It is asked once, after Load.
	Together func(*Job[T]) bool
	// Settle records the jobs' outcomes in one fenced transaction, and reports
	// whether every Done job matched its row. After an error it is called again,
	// maybe with only some of them. Its calls never overlap.
	Settle func(ctx context.Context, jobs []*Job[T]) (matched bool, err error)
	// Repair, if set, may mend the cause of a failed fetch.
	Repair func(ctx context.Context, err error)

	// Atomic says that work settles its rows, fenced, in the transaction that has
	// its effects. A lease then only keeps readers out of each other's way, so
	// rows are just read for as long as all goes well.
	Atomic bool

	Workers           int
	MaxRows, MaxBytes int
	// Horizon is how much work, in time, is fetched ahead for each worker.
	Horizon      time.Duration
	Lease        time.Duration
	CloseTimeout time.Duration
	Logger       watermill.LoggerAdapter
}

// Waker says when a table is worth scanning. *wake.Watcher is one.
type Waker interface {
	Arm(wake.Position)
	Signals() <-chan struct{}
	// Hints says that signals include writers' hints, which may leave rows unannounced.
	Hints() bool
}

// Outcome is how a job ended.
type Outcome uint8

const (
	// Released hands the row back, with no attempt used.
	Released Outcome = iota
	// Failed leaves it to Settle to put the row off or set it aside.
	Failed
	// Done lets the key go on, and has Settle remove the row.
	Done
	// Recorded is Done for a row that the worker has settled itself.
	Recorded
)

// Job is a leased row.
type Job[T any] struct {
	ID int64
	// Claims is the row's counter after this claim.
	Claims  int32
	Value   T
	Outcome Outcome
	// Outage says that the database could not be reached to settle the job, and
	// so may be why it failed.
	Outage bool

	// With ID and Claims, these are its fence: Table.Created, and when the server started.
	created, server int64

	row              backlog.Row
	bytes            int
	leased, together bool

	// Guarded by Feed.renewing.
	ending bool  // No longer to be renewed.
	until  int64 // Its lease ends no later, by the database's clock.

	// Guarded by Feed.mu.
	state  state
	since  time.Time // Of the claim, then of the start.
	cancel context.CancelCauseFunc
}

// Key identifies the job's key. A job without one shares it with no other.
func (j *Job[T]) Key() int64 { return j.row.Key }

type state uint8

const (
	waiting state = iota
	running
	finished
)

// Feed is described in the package comment. It is used for one Run or Once.
type Feed[T any] struct {
	Config[T]
	sql    statements
	clock  clock
	leases lease.Keeper[*Job[T]]

	life       context.Context // Ends last of all.
	kill       context.CancelFunc
	goroutines sync.WaitGroup
	stopping   chan struct{}
	fetchKick  chan struct{}
	settleKick chan struct{}
	drained    chan struct{} // Closed when stopped with nothing in hand.
	unsecured  atomic.Bool   // The last status said that row-level security does not apply.
	obstacles  retry.Outage  // Reports rows that cannot be claimed.
	renewing   sync.Mutex    // Held during a renewal.

	mu        sync.Mutex // Guards the fields below.
	work      sync.Cond
	index     *backlog.Index
	queue     keyed.Queue[int64, *Job[T]]
	jobs      map[int64]*Job[T] // Claimed and not yet settled.
	unsettled []*Job[T]         // Finished, for the settler.
	window    window
	claims    claims
	active    int  // Jobs waiting or running.
	bytes     int  // Their size.
	idle      int  // Workers waiting in take.
	starved   bool // The fetcher has room but nothing to claim.
	fetching  bool
	stopped   bool
	outdated  bool // The index is to be built again.
	paused    bool
	pauseSeen time.Time
}

// New returns a feed that has not started.
func New[T any](c Config[T]) *Feed[T] {
	f := &Feed[T]{
		Config: c, sql: prepare(c.Table), index: backlog.New(), jobs: map[int64]*Job[T]{},
		stopping: make(chan struct{}), drained: make(chan struct{}),
		fetchKick: make(chan struct{}, 1), settleKick: make(chan struct{}, 1),
		window:    window{workers: c.Workers, maxRows: c.MaxRows, horizon: c.Horizon, singles: 1, depth: 1},
		obstacles: retry.Outage{Logger: c.Logger, What: "claim a message"},
	}
	f.work.L = &f.mu
	f.life, f.kill = context.WithCancel(sidepool.WithPolicies(context.Background()))
	f.leases = lease.Keeper[*Job[T]]{Duration: c.Lease, Renew: f.renew, Lost: f.lost, Logger: c.Logger}
	return f
}
