package sqlroad

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

const (
	readRows  = 1000
	readBytes = 8 << 20
	// saveEvery bounds how much work a crash repeats.
	saveEvery = 100 * time.Millisecond
	// farewell bounds the statements that a shutdown waits for.
	farewell = 5 * time.Second
)

// session is a replica's time as the holder of its service's lease.
type session struct {
	*consumer
	owner    string
	progress *progress
}

// serve dispatches until ctx ends or the lease, asked for at the given time, is lost.
func (s *session) serve(ctx context.Context, asked time.Time) {
	active, lose := context.WithCancel(context.WithoutCancel(ctx))
	var upkeep sync.WaitGroup
	keeper := s.keeper(asked, lose)
	upkeep.Go(func() { keeper.Run(active) })
	upkeep.Go(func() { s.keepSaving(active) })

	work := s.dispatcher.Start(ctx, active, s)
	feeding, stop := context.WithCancel(active)
	unwatch := context.AfterFunc(ctx, stop)
	s.feed(feeding, work)
	unwatch()
	stop()
	work.Stop()
	lose()
	upkeep.Wait()

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewell)
	defer cancel()
	if err := s.save(ctx, true); err != nil {
		s.logger.Error("Cannot save the service's position, some messages will come again", err, nil)
	}
}

// feed reads the log into work until ctx ends.
func (s *session) feed(ctx context.Context, work *dispatch.Session) {
	watcher := wake.Watch(s.pool, s.table(), `"offset"`)
	defer watcher.Close()
	outage := retry.Outage{Logger: s.logger, What: "read messages"}
	for ctx.Err() == nil {
		ready := work.Changed()
		if hasRoom(work) {
			found, end, err := s.read(ctx, work)
			if err != nil {
				outage.Wait(ctx, err)
				continue
			}
			if outage.Over(); found {
				continue
			}
			watcher.Arm(wake.Position{After: end})
			ready = watcher.Signals()
		}
		select {
		case <-ready:
		case <-ctx.Done():
		}
	}
}

// hasRoom allows one read ahead, and more to get past failing keys.
func hasRoom(work *dispatch.Session) bool {
	load := work.Load()
	if load.Retrying > 0 && work.Starved() {
		return load.Held < dispatch.MaxHeld && load.Bytes < dispatch.MaxHeldBytes
	}
	return load.Held < readRows && load.Bytes < readBytes
}

// read pushes the next messages, if it finds any. end is the log's last offset
// from before it looked.
func (s *session) read(ctx context.Context, work *dispatch.Session) (found bool, end int64, err error) {
	type row struct {
		item   dispatch.Item
		ours   bool
		waited float64
	}
	var rows []*row
	topics, offsets, inherited := s.progress.next(readRows)
	b := sidepool.NewBatch()
	b.Queue(s.schema.SQL(endSQL)).QueryRow(sidepool.Into(&end))
	b.Queue(s.schema.SQL(readSQL), s.service, topics, offsets, inherited, readRows, readBytes).Query(func(result pgx.Rows) (err error) {
		rows, err = pgx.CollectRows(result, func(result pgx.CollectableRow) (*row, error) {
			var uuid, headers string
			var payload []byte
			r := &row{}
			err := result.Scan(&r.item.Tag, &r.item.Topic, &r.ours, &uuid, &headers, &payload, &r.waited)
			id, md := decode(uuid, headers)
			r.item.Message = &message.Message{UUID: id, Metadata: md, Payload: payload}
			return r, err
		})
		return err
	})
	if err := s.side.Send(ctx, b); err != nil {
		return false, 0, err
	}
	if len(rows) == 0 {
		s.progress.vanished(inherited)
	}
	for _, r := range rows {
		s.progress.read(r.item.Topic, r.item.Tag, r.ours)
		if r.ours {
			s.place.Lag(ctx, time.Duration(r.waited*float64(time.Second)))
			r.item.Edition = strconv.FormatInt(r.item.Tag, 10)
			work.Push(&r.item)
		}
	}
	return len(rows)+len(inherited) > 0, end, nil
}

func (s *session) keepSaving(ctx context.Context) {
	outage := retry.Outage{Logger: s.logger, What: "save the service's position"}
	for retry.Sleep(ctx, saveEvery) {
		if err := s.save(ctx, false); err != nil {
			outage.Wait(ctx, err)
		} else {
			outage.Over()
		}
	}
}

// save stores the session's progress, and on leaving gives up its lease.
func (s *session) save(ctx context.Context, leaving bool) error {
	positions, saved := s.progress.unsaved()
	if len(positions) == 0 && !leaving {
		return nil
	}
	b := sidepool.NewBatch()
	for _, at := range positions {
		b.Queue(s.schema.SQL(saveSQL), s.service, s.owner, at.topic, at.offset, at.pending)
	}
	if leaving {
		b.Queue(s.schema.SQL(releaseSQL), s.service, s.owner)
	}
	if err := s.side.Send(ctx, b); err != nil {
		return err
	}
	saved()
	return nil
}

// Done implements dispatch.Settler.
func (s *session) Done(it *dispatch.Item) { s.progress.done(it.Topic, it.Tag) }

// Bury implements dispatch.Settler.
func (s *session) Bury(ctx context.Context, it *dispatch.Item, attempts int, reason error) error {
	var held bool
	b := sidepool.NewBatch()
	b.Queue(s.schema.SQL(`select `+owned), s.service, s.owner).QueryRow(sidepool.Into(&held))
	b.Queue(s.schema.SQL(burySQL), s.service, s.owner, it.Tag, attempts, failure.Text(reason))
	if err := s.side.Send(ctx, b); err != nil || held {
		return err
	}
	return lease.ErrLost
}
