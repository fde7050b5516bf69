package sqllog

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
)

const (
	copyRows, copyBytes = 1000, 16 << 20
	// lookEvery is for what no new offset announces: a log that has gone back, or a
	// topic that another replica added before it died.
	lookEvery = 2 * time.Second
)

var errOldReader = errors.New("an instance of an earlier pgmill still reads the log for this service; this one takes over when it stops")

// Receive subscribes the service to topics, and copies the log to its queue until ctx ends.
func (l *Log) Receive(ctx context.Context, topics []string) (wait func(), err error) {
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return nil, err
		}
	}
	first := l.subscribe(ctx, topics)
	if first != nil && !errors.Is(first, errOldReader) {
		return nil, fmt.Errorf("pgmill: subscribe service %q: %w", l.in.Service, first)
	}
	var running sync.WaitGroup
	running.Go(func() {
		outage := retry.Outage{Logger: l.in.Logger, What: "read the log"}
		for err := first; err != nil && outage.Wait(ctx, err); {
			err = l.subscribe(ctx, topics)
		}
		l.keepCopying(ctx, &outage)
	})
	running.Go(func() {
		prune.Loop(ctx, l.config.Retention, l.in.Logger, func(ctx context.Context) (int64, error) {
			return prune.Rows(ctx, l.in.DB, l.table(), "created_at", l.sql(copiedByAll), l.config.Retention)
		})
	})
	return running.Wait, nil
}

func (l *Log) subscribe(ctx context.Context, topics []string) error {
	var ours bool
	b := l.locked()
	b.Queue(l.sql(subscribeSQL), l.in.Service, topics)
	b.Queue(l.sql(takeOverSQL), l.in.Service)
	b.Queue(l.sql(beginSQL), l.in.Service, topics)
	b.Queue(l.sql(`select `+takenOver), l.in.Service).QueryRow(sidepool.Into(&ours))
	if err := l.in.DB.Send(ctx, b); err != nil {
		return err
	}
	if !ours {
		return errOldReader
	}
	l.in.Queue.Committed(ctx)
	return l.moveDeadLetters(ctx)
}

func (l *Log) moveDeadLetters(ctx context.Context) error {
	for {
		var moved int64
		b := l.locked()
		b.Queue(l.sql(moveDeadLettersSQL), l.in.Service, copyRows).Exec(sidepool.Affected(&moved))
		if err := l.in.DB.Send(ctx, b); err != nil || moved < copyRows {
			return err
		}
	}
}

func (l *Log) keepCopying(ctx context.Context, outage *retry.Outage) {
	watcher := wake.Watch(l.pool, l.table(), `"offset"`)
	defer watcher.Close()
	look := time.NewTicker(lookEvery)
	defer look.Stop()
	// The queue is asked for room after each batch's worth of the log, whichever replica copied that.
	var askedAt, end int64
	for behind := true; ctx.Err() == nil; {
		if behind || end >= askedAt+copyRows || end < askedAt {
			if err := l.in.Queue.AwaitRoom(ctx); err != nil {
				outage.Wait(ctx, err)
				continue
			}
			askedAt = end
		}
		found, passed, last, err := l.copy(ctx)
		if err != nil {
			outage.Wait(ctx, err)
			continue
		}
		outage.Over()
		if end, behind = last, passed < found || found == copyRows; passed == 0 {
			watcher.Arm(wake.Position{After: end})
			select {
			case <-watcher.Signals():
			case <-look.C:
			case <-ctx.Done():
			}
		}
	}
}

// copy takes one batch. end is the log's last offset from before it looked.
func (l *Log) copy(ctx context.Context) (found, passed int, end int64, err error) {
	b := l.locked()
	b.Queue(lazyCommitSQL)
	b.Queue(l.sql(endSQL)).QueryRow(sidepool.Into(&end))
	b.Queue(l.sql(copySQL), l.in.Service, copyRows, copyBytes).QueryRow(sidepool.Into(&found, &passed))
	if err = l.in.DB.Send(ctx, b); err == nil && passed > 0 {
		l.in.Queue.Committed(ctx)
	}
	return found, passed, end, err
}
