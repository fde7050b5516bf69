package dispatch

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/keyed"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// maxOutageDelay bounds the wait after a failure that uses up no attempt.
const maxOutageDelay = 5 * time.Second

// Settler is a transport's side of a session. Its methods are called concurrently.
type Settler interface {
	// Done reports that an item was handled or buried.
	Done(it *Item)
	// Bury durably stores an item as a dead letter.
	Bury(ctx context.Context, it *Item, attempts int, reason error) error
}

// Session dispatches the messages that a transport fetches while its replica
// is the active one.
type Session struct {
	*Dispatcher
	settler  Settler
	ctx      context.Context // Of the handlers.
	cancel   context.CancelFunc
	shutdown context.Context
	workers  sync.WaitGroup
	changed  chan struct{}

	mu       sync.Mutex // Guards the fields below.
	queue    keyed.Queue[lane, *Item]
	waiting  map[*Item]*time.Timer // For a retry.
	due      []*Item
	load     Load
	draining bool
	pace     pace
}

// Load describes what a session holds.
type Load struct {
	// Held and Bytes measure the unsettled items.
	Held, Bytes int
	// Working is the number of busy workers, and Retrying the number of items
	// that wait for a retry.
	Working, Retrying int
	// Resting says that items are ready, and wait only because of an outage.
	Resting bool
}

// Start begins a session, which must be stopped. When active ends, the replica
// has lost its turn and handlers are cancelled at once. When shutdown ends, no
// more are started, and the running ones get CloseTimeout to finish.
func (d *Dispatcher) Start(shutdown, active context.Context, settler Settler) *Session {
	d.forgetOld()
	s := &Session{Dispatcher: d, settler: settler, shutdown: shutdown, waiting: map[*Item]*time.Timer{}, changed: make(chan struct{}, 1)}
	s.ctx, s.cancel = context.WithCancel(active)
	s.pace.outage = retry.Outage{Logger: d.logger, What: "handle messages"}
	return s
}

// Push adds an item behind the earlier ones of its key.
func (s *Session) Push(it *Item) {
	if key := it.Message.Metadata[s.config.KeyHeader]; key != "" && !s.config.Unordered {
		it.lane = lane{key: key}
	} else {
		it.lane = lane{tag: it.Tag}
	}
	size := it.Size()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.load.Held++
	s.load.Bytes += size
	s.queue.Push(it.lane, it.Tag, it)
	s.hireLocked()
}

// Load returns what the session holds now.
func (s *Session) Load() Load {
	s.mu.Lock()
	defer s.mu.Unlock()
	load := s.load
	load.Retrying, load.Resting = len(s.waiting), s.pace.interval > 0 && s.queue.Ready()
	return load
}

// Starved reports whether a worker is free only because every item that is
// held waits behind its key.
func (s *Session) Starved() bool {
	load := s.Load()
	return load.Working < s.config.Concurrency && !load.Resting
}

// Changed delivers a value after the load has gone down.
func (s *Session) Changed() <-chan struct{} { return s.changed }

// Stop starts no more handlers and waits for the running ones.
func (s *Session) Stop() {
	s.mu.Lock()
	s.draining = true
	for _, timer := range s.waiting {
		timer.Stop()
	}
	s.endRestLocked()
	s.mu.Unlock()

	var deadline sync.WaitGroup
	deadline.Go(func() {
		select {
		case <-s.shutdown.Done():
			retry.Sleep(s.ctx, s.config.CloseTimeout)
			s.cancel()
		case <-s.ctx.Done():
		}
	})
	s.workers.Wait()
	s.cancel()
	deadline.Wait()
}

func (s *Session) ending() bool { return s.shutdown.Err() != nil || s.ctx.Err() != nil }

// hireLocked starts workers while there is room for them and work for them.
func (s *Session) hireLocked() {
	for s.load.Working < s.config.Concurrency {
		it := s.takeLocked()
		if it == nil {
			return
		}
		s.load.Working++
		s.workers.Go(func() { s.work(it) })
	}
}

func (s *Session) takeLocked() (it *Item) {
	switch {
	case s.draining || s.ending() || s.pace.rest != nil:
		return nil
	// In an outage new items go first, since it may concern only those that failed.
	case s.queue.Ready() && (len(s.due) == 0 || s.pace.interval > 0):
		var one [1]*Item
		it = s.queue.Take(one[:0], 1)[0]
	case len(s.due) > 0:
		it = s.due[0]
		s.due[0], s.due = nil, s.due[1:]
	default:
		return nil
	}
	s.restLocked()
	return it
}

func (s *Session) work(it *Item) {
	for it != nil {
		wait, settled := s.attempt(it)
		if settled {
			s.settler.Done(it)
		}
		it = s.next(it, wait, settled)
		select {
		case s.changed <- struct{}{}:
		default:
		}
	}
}

// next puts an item away and returns the worker's next one, or nil.
func (s *Session) next(it *Item, wait time.Duration, settled bool) *Item {
	size := it.Size()
	s.mu.Lock()
	defer s.mu.Unlock()
	if settled {
		s.load.Held--
		s.load.Bytes -= size
		s.queue.Done(it.lane)
	} else if !s.draining {
		// Its lane stays taken, which holds back the key.
		s.waiting[it] = time.AfterFunc(wait, func() { s.wake(it) })
	}
	following := s.takeLocked()
	if following == nil {
		s.load.Working--
	}
	return following
}

func (s *Session) wake(it *Item) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.waiting, it)
	s.due = append(s.due, it)
	s.hireLocked()
}

// attempt takes an item one step further. If that does not settle it, it
// returns how long to wait before the next.
func (s *Session) attempt(it *Item) (wait time.Duration, settled bool) {
	r := s.recall(it)
	if wait := time.Until(r.due); wait > 0 {
		return wait, false
	}
	if !s.exhausted(r) {
		ctx, cancel := context.WithCancel(s.ctx)
		err := Deliver(ctx, s.place, s.handle, it.Topic, it.Message)
		cancel()
		s.observe(err)
		switch {
		case err == nil:
			if r.failures > 0 {
				s.forget(it)
			}
			return 0, true
		case s.ending() || pgerr.IsOutage(err):
			return s.outageDelay(it), false
		}
		r = record{failures: r.failures + 1, due: time.Now(), reason: err}
		if !s.exhausted(r) {
			wait = retry.Delay(r.failures, s.config.RetryDelay, s.config.MaxRetryDelay)
			r.due = r.due.Add(wait)
			s.remember(it, r)
			s.place.Retried(s.ctx)
			return wait, false
		}
		s.remember(it, r)
	}
	return s.bury(it, r)
}

func (s *Session) exhausted(r record) bool {
	return r.failures >= s.config.MaxDeliveries || failure.IsPermanent(r.reason)
}

func (s *Session) bury(it *Item, r record) (wait time.Duration, settled bool) {
	fields := watermill.LogFields{"message_uuid": it.Message.UUID, "topic": it.Topic, "attempts": r.failures}
	if err := s.settler.Bury(s.ctx, it, r.failures, r.reason); err != nil {
		s.logger.Error("Cannot store a dead letter, retrying", err, fields)
		return s.outageDelay(it), false
	}
	s.logger.Error("Message is a dead letter", r.reason, fields)
	s.place.SetAside(s.ctx, telemetry.DeadLetter, 1)
	s.forget(it)
	return 0, true
}

func (s *Session) outageDelay(it *Item) time.Duration {
	it.outages++
	return retry.Delay(it.outages, s.config.RetryDelay, maxOutageDelay)
}
