package intentstore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/wake"
)

const (
	sweepEvery = 2 * time.Second
	// maxLookAhead bounds the time for which a pass holds the resumers' lock.
	maxLookAhead = 2048
	finalTimeout = 2 * time.Second

	// A pass costs as much as several commands. So while the claims of one run,
	// the resumer lets work gather for the next. A lone claim causes no pause.
	pausePerClaim = 250 * time.Microsecond
	maxPause      = 8 * time.Millisecond
)

// The resumer hands over what is due: new commands, retries, the next command
// of an aggregate, and whatever a dead process left behind.
type resumer struct {
	runner  *Runner
	signals chan struct{}

	// These belong to run.
	watcher   *wake.Watcher
	lookAhead int
	swept     time.Time
	reached   time.Time // When the last pass that succeeded began.
	failing   bool      // The last pass did not succeed.
	cutOff    time.Time // The latest time known to be in a long outage.

	mu    sync.Mutex
	freed map[string]struct{} // Aggregates whose turn has ended.
}

func newResumer(r *Runner) *resumer {
	return &resumer{runner: r, signals: make(chan struct{}, 1), freed: map[string]struct{}{}}
}

func (s *resumer) wake() {
	select {
	case s.signals <- struct{}{}:
	default:
	}
}

// free has the next command of each aggregate made due. The end of the turn
// must have committed.
func (s *resumer) free(aggregates ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, a := range aggregates {
		if a != "" {
			s.freed[a] = struct{}{}
			s.wake()
		}
	}
}

func (s *resumer) takeFreed() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	freed := slices.Collect(maps.Keys(s.freed))
	clear(s.freed)
	return freed
}

func (s *resumer) run() {
	r := s.runner
	outage := retry.Outage{Logger: r.logger, What: "resume intents"}
	// The watcher's own poll follows rising ids, and would miss retries and late commits.
	poll := time.NewTicker(wake.PollEvery)
	defer poll.Stop()
	for polled := true; r.ctx.Err() == nil; {
		if err := s.step(polled); err != nil {
			outage.Wait(r.ctx, err)
			continue
		}
		outage.Over()
		var hints <-chan struct{}
		if s.watcher != nil {
			hints = s.watcher.Signals()
		}
		polled = false
		select {
		case <-poll.C:
			polled = true
		case <-hints:
		case <-s.signals:
		case <-r.ctx.Done():
		}
	}
}

// plan returns a pass that claims as much as there is room for.
func (s *resumer) plan() (p pass, serving bool) {
	r := s.runner
	p = pass{lookAhead: s.lookAhead, running: r.runningIDs()}
	if r.config.Transport != nil {
		p.light, p.heavy = transportBatch, transportBatch
		return p, true
	}
	if p.topics = r.topics(); len(p.topics) > 0 {
		p.light, p.heavy = r.light.room(), r.heavy.room()
	}
	return p, len(p.topics) > 0
}

// step makes one pass, if there is a use for it, and hands over its claims.
func (s *resumer) step(polled bool) error {
	r := s.runner
	p, serving := s.plan()
	if serving {
		if err := s.watch(); err != nil {
			return err
		}
	}
	// Between polls, light commands do not pay for a look at an idle heavy lane.
	if !polled && !r.heavy.active() && r.config.Transport == nil {
		p.heavy = 0
	}
	if serving && !polled && p.light+p.heavy == 0 {
		return nil
	}
	if p.freed = s.takeFreed(); len(p.freed) == 0 && p.light+p.heavy == 0 {
		return nil
	}
	asked := time.Now()
	p.patient = s.patient()
	// Cancelling a pass could leave claims that nobody knows of until the grace is over.
	moved, err := r.store.advance(context.Background(), &r.config, p)
	if s.failing = err != nil; s.failing {
		s.free(p.freed...)
		return err
	}
	s.reached = asked
	claimed := s.sort(moved)
	if r.config.Transport != nil {
		return r.send(claimed)
	}
	for _, intent := range claimed {
		j := r.hold(ticketOf(intent), asked)
		r.enqueue(j, func() { r.deliver(j, intent) })
	}
	if len(claimed) > 1 {
		retry.Sleep(r.ctx, min(time.Duration(len(claimed))*pausePerClaim, maxPause))
	}
	return nil
}

// patient reports whether an outage long enough to end leases is less than a
// grace ago. The workers were probably cut off as well. They get that time to
// give their attempts back, before they are taken for dead.
func (s *resumer) patient() bool {
	grace := s.runner.config.Grace
	if s.failing && time.Since(s.reached) > grace/2 {
		s.cutOff = time.Now()
	}
	return time.Since(s.cutOff) < grace
}

// watch starts to listen for hints, and now and then frees stalled aggregates.
func (s *resumer) watch() error {
	store := s.runner.store
	if s.watcher == nil {
		s.watcher = wake.Watch(store.pool, store.sql(table), "seq")
	}
	if time.Since(s.swept) < sweepEvery {
		return nil
	}
	// A sweep that fails must not stand in the way of the passes.
	s.swept = time.Now()
	stalled, err := store.stalled(s.runner.ctx)
	s.free(stalled...)
	return err
}

// sort deals with the intents that a pass kept or queued, and returns its claims.
func (s *resumer) sort(moved []Intent) (claimed []Intent) {
	lookAhead := 0
	for _, i := range moved {
		switch i.State {
		case Queued:
			lookAhead = min(4*s.lookAhead+8, maxLookAhead)
			s.wake()
		case Kept:
			s.runner.reportKept(ticketOf(i), errors.New(i.LastFailure))
			s.free(i.AggregateID)
			s.wake()
		default:
			claimed = append(claimed, i)
		}
	}
	s.lookAhead = lookAhead
	return claimed
}

// close passes on the last turns that ended here. Should that fail, another
// resumer's sweep does it.
func (s *resumer) close() {
	if s.watcher != nil {
		s.watcher.Close()
	}
	if freed := s.takeFreed(); len(freed) > 0 {
		ctx, cancel := context.WithTimeout(context.Background(), finalTimeout)
		defer cancel()
		_, _ = s.runner.store.advance(ctx, &s.runner.config, pass{freed: freed})
	}
}
