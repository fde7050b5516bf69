package outboxforwarder

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/feed"
)

const (
	// A best-effort destination may fall behind by this much.
	tapRows  = 16384
	tapBytes = 32 << 20
	// On Close it gets this long to catch up.
	tapGrace = time.Second
)

var errBehind = errors.New("the best-effort destination has fallen behind, and messages to it are dropped")

type tapped struct {
	stored
	id      int64
	created time.Time
}

// tap stands between a best-effort destination and its lane. The lane only copies
// rows into it, so they are done whatever the destination does.
type tap struct {
	*destination
	rows  chan tapped
	bytes atomic.Int64
	stop  context.CancelFunc
	done  sync.WaitGroup
}

func startTap(d *destination) *tap {
	ctx, stop := context.WithCancel(context.Background())
	t := &tap{destination: d, rows: make(chan tapped, tapRows), stop: stop}
	t.done.Go(func() { t.run(ctx) })
	return t
}

// take is the lane's work. It never waits.
func (t *tap) take(w *feed.Work[claim]) {
	for _, j := range w.Jobs {
		if c := &j.Value; !c.Done && !t.offer(tapped{c.stored, j.ID, c.created}) {
			t.outage.Failed(errBehind)
		}
		j.Outcome, j.Value.stored = feed.Done, stored{}
	}
}

func (t *tap) offer(row tapped) bool {
	if t.bytes.Load() >= tapBytes {
		return false
	}
	select {
	case t.rows <- row:
		t.bytes.Add(int64(row.size()))
		return true
	default:
		return false
	}
}

func (t *tap) run(ctx context.Context) {
	for row := range t.rows {
		t.bytes.Add(-int64(row.size()))
		if ctx.Err() != nil {
			continue
		}
		topic, msg := row.message(row.id, row.created)
		wanted, err := t.wants(topic, msg)
		if wanted {
			err = t.publishWithin(ctx, topic, []*message.Message{msg})
		}
		if err == nil {
			t.outage.Over()
		} else if ctx.Err() == nil {
			t.outage.Failed(err)
		}
	}
}

func (t *tap) close() {
	close(t.rows)
	defer time.AfterFunc(tapGrace, t.stop).Stop()
	t.done.Wait()
	t.stop()
}
