package dispatch

import (
	"time"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
)

// pace lets one item start at a time while handlers report an outage. Otherwise
// the workers would race through all that is held, and fail every key.
type pace struct {
	outage retry.Outage
	// interval is the time between two starts, and zero while all is well.
	interval time.Duration
	// rest is set until the next start is allowed.
	rest *time.Timer
}

// observe takes a handler's result. Anything but an outage ends one.
func (s *Session) observe(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.draining || s.ending():
	case pgerr.IsOutage(err):
		s.pace.interval = s.pace.outage.Failed(err)
		s.restLocked()
	case s.pace.interval > 0:
		s.pace.interval = 0
		s.pace.outage.Over()
		s.endRestLocked()
		s.hireLocked()
	}
}

// restLocked holds back the next start, if there is an outage.
func (s *Session) restLocked() {
	if s.pace.interval == 0 || s.pace.rest != nil {
		return
	}
	var rest *time.Timer
	rest = time.AfterFunc(s.pace.interval, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.pace.rest == rest {
			s.pace.rest = nil
			s.hireLocked()
		}
	})
	s.pace.rest = rest
}

func (s *Session) endRestLocked() {
	if s.pace.rest != nil {
		s.pace.rest.Stop()
		s.pace.rest = nil
	}
}
