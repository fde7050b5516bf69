package outboxforwarder

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// horizon is about how long one call to a destination should take at most.
const horizon = 500 * time.Millisecond

// lane feeds the outbox to one destination.
type lane struct {
	*destination
	forwarder *Forwarder
	side      *sidepool.Pool
	taps      taps
	sql       laneSQL
	feed      *feed.Feed[claim]
}

// claim is a leased row.
type claim struct {
	stored
	// By the database's clock. ready is when its delay ended, or else created.
	created, ready, claimed time.Time
	record
	recordJSON string
	firstClaim bool

	// msg has not been given to the publisher yet, or is nil.
	msg *message.Message
	id  string

	// failure is why the job Failed, and blamed says that it counts as an attempt.
	failure error
	blamed  bool
}

// outgoing returns the message to send. A wait that was served in the outbox is
// taken off, or a destination that knows of delays would serve it again.
func (c *claim) outgoing(id int64) (topic string, msg *message.Message) {
	if topic, msg = c.message(id, c.created); c.ready.After(c.created) {
		delete(msg.Metadata, wire.DelayedFor)
	}
	return topic, msg
}

// record is what a row remembers of one destination.
type record struct {
	Done bool `json:"done,omitempty"`
	// Failures counts every failure, and Attempts those that were the message's fault.
	Failures int    `json:"failures,omitempty"`
	Attempts int    `json:"attempts,omitempty"`
	Error    string `json:"error,omitempty"`
}

type job = feed.Job[claim]

func (f *Forwarder) newLane(d *destination, side *sidepool.Pool, taps taps) *lane {
	var names []string
	for _, other := range f.destinations {
		names = append(names, other.Name)
	}
	c := f.config
	l := &lane{destination: d, forwarder: f, side: side, taps: taps, sql: newLaneSQL(f.schema, d.Name, names, c.KeyHeader, c.Retention > 0, len(f.bestEffort) > 0)}
	l.feed = feed.New(feed.Config[claim]{
		DB: side, Table: l.sql.table, Load: l.load, Settle: l.settle,
		Fields: func(c *claim, dest []any) []any {
			return append(c.fields(dest), &c.created, &c.ready, &c.claimed, &c.recordJSON, &c.firstClaim)
		},
		Workers: c.Concurrency, MaxRows: (c.Concurrency + 1) * c.BatchSize, MaxBytes: c.PrefetchBytes,
		Horizon: horizon, Lease: c.Lease, CloseTimeout: c.CloseTimeout, Logger: d.logger,
	})
	return l
}

func (l *lane) load(j *job) (bytes int) {
	c := &j.Value
	if c.recordJSON != "" {
		// A record damaged by hand starts over.
		_ = json.Unmarshal([]byte(c.recordJSON), &c.record)
	}
	if c.firstClaim {
		l.taps.offer(tapped{c.stored, j.ID, c.created})
	}
	return c.size()
}

// work delivers a batch and sets each job's outcome.
func (l *lane) work(w *feed.Work[claim]) { l.attempt(w) }

func (l *lane) once(ctx context.Context) (delivered int, first error) {
	var mu sync.Mutex
	err := l.feed.Once(ctx, l.forwarder.config.BatchSize, func(w *feed.Work[claim]) {
		a := l.attempt(w)
		w.Pause = 0
		mu.Lock()
		defer mu.Unlock()
		if delivered += a.delivered; first == nil {
			first = a.err
		}
	})
	if err == nil {
		err = first
	}
	if err != nil {
		err = fmt.Errorf("forward to %q: %w", l.Name, err)
	}
	return delivered, err
}
