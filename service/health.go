package service

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
)

const (
	// healthAge is how long one answer serves all who ask.
	healthAge     = 500 * time.Millisecond
	healthTimeout = 3 * time.Second
)

var errNotRunning = errors.New("the service is not running yet")

type health struct {
	mu    sync.Mutex // Held while asking, so that callers share the answer.
	asked time.Time
	err   error
}

// Health returns a readiness check. It answers 200 while [Service.Check] returns
// nil, and otherwise 503. The cause goes to the log, since it may name servers.
func (s *Service) Health() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		if s.Check() != nil {
			http.Error(w, "not ready", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
}

// Check returns nil only while the service can work: it is running and not
// stopping, its database takes writes, and it can consume from its transport.
// However often it is called, it asks them at most twice a second.
func (s *Service) Check() error {
	if err := context.Cause(s.life); err != nil {
		return err
	}
	select {
	case <-s.running:
	default:
		return errNotRunning
	}
	h := &s.health
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Since(h.asked) < healthAge {
		return h.err
	}
	ctx, cancel := context.WithTimeout(s.life, healthTimeout)
	defer cancel()
	err := s.transport.Check(ctx)
	if err != nil && h.err == nil && s.life.Err() == nil {
		s.logger.Error("Service is not ready", err, watermill.LogFields{"service": s.config.Service})
	}
	h.asked, h.err = time.Now(), err
	return err
}
