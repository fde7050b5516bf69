package broadcast

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

// spacing is the least time between two reads, so that a steady stream is read in batches.
const spacing = 2 * time.Millisecond

// position is how far a reader has read.
type position struct {
	// snapshot is nil for a reader that starts with whatever commits next.
	snapshot *string
	// nextXID is the first transaction that the snapshot knows nothing about.
	nextXID int64
	// open says that some transaction before nextXID had not ended.
	open bool
	// round is the latest round of deleting.
	round int64
	// server is when Postgres started. After a failover, transaction ids may be used again.
	server float64
}

// follows reports whether a read from last to p found everything in between.
func (p position) follows(last position) bool {
	return last.snapshot != nil && p.server == last.server && (p.round == last.round || p.round == last.round+1)
}

// reader fills the buffers of a PubSub's subscriptions.
type reader struct {
	pubsub *PubSub
	stop   context.CancelFunc
	at     position

	mu     sync.Mutex // Guards topics. Taken before subscription.mu.
	topics map[string]map[*subscription]struct{}
}

func (r *reader) run(ctx context.Context) {
	watcher := wake.Watch(r.pubsub.pool, r.pubsub.schema.SQL(table), "xid")
	defer watcher.Close()
	outage := retry.Outage{Logger: r.pubsub.logger, What: "read broadcasts"}
	for failed := false; ; {
		last := r.at
		found, err := r.read(ctx)
		if err != nil {
			if failed = true; !outage.Wait(ctx, err) {
				return
			}
			continue
		}
		outage.Over()
		if failed || !r.at.follows(last) {
			failed = false
			r.tellMissed()
		}

		// The watcher's poll finds new transactions only. A writer sends no hint for
		// what follows closely on its last one.
		wait := wake.SweepEvery
		if found {
			wait = wake.NotifyEvery
		} else if r.at.open {
			wait = wake.PollEvery
		}
		watcher.Arm(wake.Position{After: r.at.nextXID - 1})
		select {
		case <-watcher.Signals():
		case <-time.After(wait):
		case <-ctx.Done():
		}
		if !retry.Sleep(ctx, spacing) {
			return
		}
	}
}

// read hands on each new message as it arrives, and moves the position.
func (r *reader) read(ctx context.Context) (found bool, err error) {
	var next position
	var topic, headers *string
	var payload []byte
	b := sidepool.NewBatch()
	b.Queue(r.pubsub.schema.SQL(readSQL), r.pubsub.config.Service, r.at.snapshot).Query(func(rows pgx.Rows) error {
		columns := []any{&next.snapshot, &next.nextXID, &next.open, &next.round, &next.server, &topic, &headers, &payload}
		_, err := pgx.ForEachRow(rows, columns, func() error {
			if topic != nil {
				found = true
				r.offer(*topic, *headers, payload)
			}
			return nil
		})
		return err
	})
	switch err = r.pubsub.side.Send(ctx, b); {
	case err == nil:
		r.at = next
	case found:
		// Reading again would repeat what has been handed on.
		r.at = position{}
	}
	return found, err
}

func (r *reader) offer(topic, headers string, payload []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.topics[topic]) == 0 {
		return
	}
	metadata, _ := wire.DecodeHeaders(headers)
	e := &entry{topic: topic, metadata: metadata, payload: payload, size: len(headers) + len(payload)}
	for s := range r.topics[topic] {
		s.add(e)
	}
}

func (r *reader) tellMissed() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, subscriptions := range r.topics {
		for s := range subscriptions {
			s.miss()
		}
	}
}

func (r *reader) join(s *subscription, topics []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, topic := range topics {
		if r.topics[topic] == nil {
			r.topics[topic] = map[*subscription]struct{}{}
		}
		r.topics[topic][s] = struct{}{}
	}
}

// leave reports whether s was the last subscription.
func (r *reader) leave(s *subscription, topics []string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, topic := range topics {
		if delete(r.topics[topic], s); len(r.topics[topic]) == 0 {
			delete(r.topics, topic)
		}
	}
	return len(r.topics) == 0
}
