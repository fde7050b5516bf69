package outboxforwarder

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
)

const (
	// A success says something about the next failure for this long.
	witnessLife = 5 * time.Second
	// Suspects and recoveries are forgotten after this long without another.
	memory      = 10 * time.Minute
	maxSuspects = 1 << 18
)

// isOutage reports whether err says by itself that the destination is away.
func isOutage(err error) bool {
	netErr, ok := errors.AsType[*net.OpError](err)
	away := ok && netErr.Op == "dial" || pgerr.IsOutage(err) || errors.Is(err, failure.ErrClosed)
	return away && !failure.IsPermanent(err)
}

// blame is how sure it is that a failure was the message's own. All but the first
// use up an attempt.
type blame uint8

const (
	blameless blame = iota
	// presumed could still be an outage that began just before the message.
	presumed
	// confirmed follows a delivery that came after the message's previous failure.
	confirmed
	// certain is known from the error.
	certain
)

// health tells a refused message from an outage when the error does not.
//
// A failure is the message's own if others got through around it: between two
// of its failures, or just before the first while it stood in line with them.
// Any failure without such proof raises a doubt, and then nothing is blamed
// until the next success. So in an outage, each message clears the others.
//
// When a message that failed by itself gets through after all, the destination
// was at fault, and all earlier proof is void.
type health struct {
	mu       sync.Mutex
	suspects map[int64]suspect // By row.
	noted    time.Time         // The latest addition to suspects.
	// witness is the latest delivery, until a message has been blamed on it.
	witness witness
	// succeeded is when the latest call that succeeded began.
	succeeded          time.Time
	doubted, recovered time.Time
}

// suspect is a message that has failed, or was put off behind some that did.
type suspect struct {
	since       time.Time
	failedAlone time.Time // The latest time, if any.
	proven      bool
}

type witness struct {
	key       int64
	claimed   time.Time // By the database's clock.
	delivered time.Time
}

// vouches reports whether j was waiting while the witness got through. With one
// key, an outage only ever fails one message, so a witness needs another key.
func (w witness) vouches(j *job) bool {
	return w.key != j.Key() && !j.Value.ready.After(w.claimed) && time.Since(w.delivered) < witnessLife
}

// success records that a call which began at some time delivered jobs.
func (h *health) success(began time.Time, jobs []*job) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if began.After(h.succeeded) {
		h.succeeded = began
	}
	last := jobs[len(jobs)-1]
	h.witness = witness{last.Key(), last.Value.claimed, time.Now()}
	for _, j := range jobs {
		if !h.suspects[j.ID].failedAlone.IsZero() {
			h.suspects, h.witness, h.recovered = nil, witness{}, time.Now()
		}
		delete(h.suspects, j.ID)
	}
}

// blames records that j failed in a call of its own, and returns how far it is
// at fault. vouched says that its neighbour in the batch has just got through.
func (h *health) blames(j *job, vouched bool) blame {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.suspect(j)
	outlasted := !s.failedAlone.IsZero() && h.succeeded.After(s.failedAlone)
	s.failedAlone = time.Now()
	// Attempts carries proof over from another forwarder.
	s.proven = s.proven || h.succeeded.After(s.since) || j.Value.Attempts > 0 && time.Since(h.recovered) > memory
	if !s.proven {
		s.proven = vouched || h.witness.vouches(j)
		h.witness = witness{}
	}
	if !s.proven {
		h.doubted = time.Now()
	}
	h.note(j, s)
	switch {
	case !s.proven || h.doubted.After(h.succeeded):
		return blameless
	case outlasted:
		return confirmed
	}
	return presumed
}

// doubt records that the destination may be down, and that jobs wait because of it.
func (h *health) doubt(jobs ...*job) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.doubted = time.Now()
	for _, j := range jobs {
		h.note(j, h.suspect(j))
	}
}

// down records an outage that the error made plain.
func (h *health) down() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.suspects, h.witness, h.doubted, h.recovered = nil, witness{}, time.Now(), time.Now()
}

// forget drops a message that was parked for good.
func (h *health) forget(j *job) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.suspects, j.ID)
}

// failing returns about how many messages are waiting for a retry.
func (h *health) failing() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.suspects)
}

func (h *health) suspect(j *job) suspect {
	if s, ok := h.suspects[j.ID]; ok {
		return s
	}
	return suspect{since: time.Now()}
}

func (h *health) note(j *job, s suspect) {
	// Rows that other forwarders deliver would otherwise stay for ever.
	if h.suspects == nil || time.Since(h.noted) > memory {
		h.suspects = map[int64]suspect{}
	}
	if _, known := h.suspects[j.ID]; known || len(h.suspects) < maxSuspects {
		h.suspects[j.ID], h.noted = s, time.Now()
	}
}
