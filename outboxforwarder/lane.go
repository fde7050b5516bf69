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
	tap       *tap // Of a best-effort destination.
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

	// msg has not been given to the publisher yet, or is nil.
	msg *message.Message
	id  string

	// failure is why the job Failed.
	failure error
	blame   blame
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
	Failures int `json:"failures,omitempty"`
	Attempts int `json:"attempts,omitempty"`
	// Confirmed counts the attempts before which another message got through.
	Confirmed int       `json:"confirmed,omitempty"`
	Error     string    `json:"error,omitempty"`
	Parked    time.Time `json:"parked,omitzero"`
}

type job = feed.Job[claim]

func (f *Forwarder) newLane(d *destination, side *sidepool.Pool) *lane {
	var names []string
	for _, other := range f.destinations {
		names = append(names, other.Name)
	}
	c := f.config
	l := &lane{destination: d, forwarder: f, side: side, sql: newLaneSQL(f.schema, d.Name, names, c.KeyHeader, c.Retention > 0)}
	if d.BestEffort {
		l.tap = startTap(d)
	}
	l.feed = feed.New(feed.Config[claim]{
		DB: side, Table: l.sql.table, Load: l.load, Settle: l.settle, Atomic: d.joins,
		Fields: func(c *claim, dest []any) []any {
			return append(c.fields(dest), &c.created, &c.ready, &c.claimed, &c.recordJSON)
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
