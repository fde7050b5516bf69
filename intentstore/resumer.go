package intentstore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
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

	// startMargin is how long a handler is given to begin before a rate's period starts.
	startMargin = 100 * time.Millisecond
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
	chores    retry.Outage
	releasing bool      // The last pass was followed by a release of timers, and more may be due.
	reached   time.Time // When the last pass that succeeded began.
	failing   bool      // The last pass did not succeed.
	cutOff    time.Time // The latest time known to be in a long outage.

	mu      sync.Mutex          // Guards the fields below.
	freed   map[string]struct{} // Aggregates whose turn has ended.
	started []start
}

// A start is a hand-over under a rate whose handler has begun.
type start struct {
	HandOver
	period time.Duration
}

func newResumer(r *Runner) *resumer {
	return &resumer{
		runner: r, signals: make(chan struct{}, 1), freed: map[string]struct{}{},
		chores: retry.Outage{Logger: r.logger, What: "release timers or sweep intents"},
	}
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

// starting says that a handler under a rate is about to begin. Its period is counted
// from when it has returned, or from a little later than now if that is sooner. So
// no delay on the way brings two starts closer than the rate allows.
func (s *resumer) starting(h HandOver, period time.Duration) (returned func()) {
	report := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.started = append(s.started, start{h, period})
		s.wake()
	}
	timer := time.AfterFunc(min(period/4, startMargin), report)
	return func() {
		if timer.Stop() {
			report()
		}
	}
}

func (s *resumer) take() (freed []string, started []start) {
	s.mu.Lock()
	defer s.mu.Unlock()
	freed, started, s.started = slices.Collect(maps.Keys(s.freed)), s.started, nil
	clear(s.freed)
	return freed, started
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
	for _, topic := range p.topics {
		if r.isHeavy(topic) {
			p.heavyTopics = append(p.heavyTopics, topic)
		}
	}
	return p, len(p.topics) > 0
}

// step makes one pass, if there is a use for it, and hands over its claims.
func (s *resumer) step(polled bool) error {
	r := s.runner
	p, serving := s.plan()
	if serving {
		// Nothing is claimed before the runner's own limits are known.
		if r.unregistered.Load() {
			if err := r.register(r.ctx); err != nil {
				r.unregistered.Store(true)
				return err
			}
		}
		s.sweep()
	}
	// Between polls, light commands do not pay for a look at an idle heavy lane.
	if !polled && !s.releasing && !r.heavy.active() && r.config.Transport == nil {
		p.heavy = 0
	}
	p.polling = serving && (polled || s.releasing)
	if serving && !p.polling && p.light+p.heavy == 0 {
		return nil
	}
	freed, started := s.take()
	if p.freed = freed; len(freed)+len(started)+p.light+p.heavy == 0 && !p.polling {
		return nil
	}
	for _, st := range started {
		p.started = append(p.started, st.HandOver)
	}
	asked := time.Now()
	p.patient = s.patient()
	// Cancelling a pass could leave claims that nobody knows of until the grace is over.
	result, err := r.store.advance(context.Background(), &r.config, p)
	if s.failing = err != nil; s.failing {
		s.free(freed...)
		return err
	}
	s.reached = asked
	s.follow(result, started)
	return s.handOver(result.claimed, asked)
}

func (s *resumer) handOver(claimed []Intent, asked time.Time) error {
	r := s.runner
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

// sweep starts to listen for hints. Now and then it frees stalled aggregates and
// shows that the runner is alive. Its failures do not stand in the way of the passes.
func (s *resumer) sweep() {
	r := s.runner
	if s.watcher == nil {
		s.watcher = wake.Watch(r.store.pool, r.store.sql(table), "seq")
		r.work.Go(func() { prune.Loop(r.ctx, r.config.ResultRetention, r.logger, r.prune) })
	}
	if time.Since(s.swept) < sweepEvery {
		return
	}
	s.swept = time.Now()
	stalled, err := r.store.stalled(r.ctx, r.config.Service)
	s.free(stalled...)
	if err == nil {
		err = r.register(r.ctx)
	}
	s.reportChore(err)
}

func (s *resumer) reportChore(err error) {
	if err == nil {
		s.chores.Over()
	} else if s.runner.ctx.Err() == nil {
		s.chores.Failed(err)
	}
}

// follow does all that a pass calls for, apart from handing over its claims.
func (s *resumer) follow(result passResult, started []start) {
	r := s.runner
	s.free(result.freed...)
	for _, i := range result.kept {
		r.reportKept(ticketOf(i), errors.New(i.LastFailure))
		s.free(i.AggregateID)
		s.wake()
	}
	for _, i := range result.unwanted {
		r.logger.Error("Command has no handler, and will be kept unless one appears", errNoHandler, ticketOf(i).fields())
	}
	for _, st := range started {
		// Beside a long period, the wait for the next poll is nothing.
		if st.period <= time.Minute {
			time.AfterFunc(st.period, s.wake)
		}
	}

	lookAhead := 2 * result.locked
	if result.queued > 0 {
		lookAhead = max(lookAhead, 4*s.lookAhead+8)
	}
	lookAhead = min(lookAhead, maxLookAhead)
	if result.queued > 0 || lookAhead > s.lookAhead {
		s.wake()
	}
	s.lookAhead = lookAhead

	if s.releasing = false; result.timersDue {
		var err error
		if s.releasing, err = r.store.releaseTimers(r.ctx); s.releasing {
			s.wake()
		}
		s.reportChore(err)
	}
}

// close passes on the last turns that ended here, and says that the runner has
// gone. Should that fail, other resumers soon find out by themselves.
func (s *resumer) close() {
	r := s.runner
	ctx, cancel := context.WithTimeout(context.Background(), finalTimeout)
	defer cancel()
	if freed, _ := s.take(); len(freed) > 0 {
		_, _ = r.store.advance(ctx, &r.config, pass{freed: freed})
	}
	if s.watcher != nil {
		s.watcher.Close()
		_, _ = r.store.write(ctx, sidepool.NewBatch(), unregisterSQL, r.id)
	}
}
