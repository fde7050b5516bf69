package outboxforwarder

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/tidwall/gjson"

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
	tap       *tap // Of a best-effort destination.
	sql       laneSQL
	feed      *feed.Feed[claim]
}

// claim is a leased row.
type claim struct {
	stored
	created time.Time
	delayed bool
	// waited is for how many seconds it had been due when it was read.
	waited float64
	read   time.Time
	record
	recordJSON string
	parked     bool // Already when it was read.

	// msg has not been given to the publisher yet, or is nil.
	msg *message.Message
	id  string

	// These are about a job that Failed. crowded says that many others did too.
	failure error
	crowded bool
	verdict verdict
}

// age returns how long ago the row first became due.
func (c *claim) age() time.Duration {
	return time.Duration(c.waited*float64(time.Second)) + time.Since(c.read)
}

// outgoing returns the message to send. A wait that was served in the outbox is
// taken off, or a destination that knows of delays would serve it again. So is a
// time that only Postgres can read, or that an operator has brought forward.
func (c *claim) outgoing(id int64) (topic string, msg *message.Message) {
	if topic, msg = c.message(id, c.created); c.delayed {
		delete(msg.Metadata, wire.DelayedFor)
		if delay, err := wire.ParseDelay(msg.Metadata); err != nil || delay.Until.After(time.Now()) {
			delete(msg.Metadata, wire.DelayedUntil)
		}
	}
	return topic, msg
}

// record is what a row remembers of one destination.
type record struct {
	Done bool `json:"done,omitempty"`
	// Failures counts every failure, and Attempts those that were no outage.
	Failures  int    `json:"failures,omitempty"`
	Attempts  int    `json:"attempts,omitempty"`
	Error     string `json:"error,omitempty"`
	Permanent bool   `json:"permanent,omitempty"`
}

type job = feed.Job[claim]

func (f *Forwarder) newLane(d *destination, sql laneSQL, side *sidepool.Pool) *lane {
	c := f.config
	l := &lane{destination: d, forwarder: f, side: side, sql: sql}
	if d.BestEffort {
		l.tap = startTap(d)
	}
	l.feed = feed.New(feed.Config[claim]{
		DB: side, Table: l.sql.table, Load: l.load, Settle: l.settle, Atomic: d.joins,
		Fields: func(c *claim, dest []any) []any {
			return append(c.fields(dest), &c.created, &c.delayed, &c.waited, &c.recordJSON)
		},
		Workers: c.Concurrency, MaxRows: (c.Concurrency + 1) * c.BatchSize, MaxBytes: c.PrefetchBytes,
		Horizon: horizon, Lease: c.Lease, CloseTimeout: c.CloseTimeout, Logger: d.logger,
	})
	return l
}

func (l *lane) load(j *job) (bytes int) {
	c := &j.Value
	if c.read = time.Now(); c.recordJSON != "" {
		// What was damaged by hand starts over.
		_ = json.Unmarshal([]byte(c.recordJSON), &c.record)
		c.parked = gjson.Get(c.recordJSON, "parked").Exists()
	}
	return c.size()
}

// work delivers a batch and sets each job's outcome.
func (l *lane) work(w *feed.Work[claim]) { l.attempt(w) }

func (l *lane) close() {
	if l.tap != nil {
		l.tap.close()
	}
}

func (l *lane) once(ctx context.Context) (delivered int, first error) {
	var mu sync.Mutex
	err := l.feed.Once(ctx, l.forwarder.config.BatchSize, func(w *feed.Work[claim]) {
		a := l.attempt(w)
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
