package outboxforwarder

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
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

// tap passes rows to a best-effort destination, in the order they were claimed.
type tap struct {
	*destination
	rows  chan tapped
	bytes atomic.Int64
}

type taps struct {
	all  []*tap
	stop context.CancelFunc
	done *sync.WaitGroup
}

func startTaps(destinations []*destination) taps {
	ctx, stop := context.WithCancel(context.Background())
	ts := taps{stop: stop, done: &sync.WaitGroup{}}
	for _, d := range destinations {
		t := &tap{destination: d, rows: make(chan tapped, tapRows)}
		ts.all = append(ts.all, t)
		ts.done.Go(func() { t.run(ctx) })
	}
	return ts
}

// offer never waits.
func (ts taps) offer(row tapped) {
	for _, t := range ts.all {
		if t.bytes.Load() < tapBytes {
			select {
			case t.rows <- row:
				t.bytes.Add(int64(row.size()))
				continue
			default:
			}
		}
		t.outage.Failed(errBehind)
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

func (ts taps) close() {
	for _, t := range ts.all {
		close(t.rows)
	}
	defer time.AfterFunc(tapGrace, ts.stop).Stop()
	ts.done.Wait()
	ts.stop()
}
