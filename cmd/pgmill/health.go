package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/pgmill/pgmill/outboxforwarder"
)

const (
	healthPath    = "/healthz"
	healthTimeout = 5 * time.Second
)

// health judges forwarders by their outboxes, so it cannot be well while
// messages stand still, whatever the cause.
type health struct {
	forwarders map[string]*outboxforwarder.Forwarder
	maxLag     time.Duration
	probes     singleflight.Group // Concurrent requests share one count.
}

type verdict struct {
	Status   string                  `json:"status"`
	Outboxes map[string]outboxStatus `json:"outboxes"`
}

func (h *health) serve(ctx context.Context, listener net.Listener) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+healthPath, func(w http.ResponseWriter, _ *http.Request) {
		shared, _, _ := h.probes.Do("", func() (any, error) { return h.check(ctx), nil })
		w.Header().Set("Content-Type", "application/json")
		if shared.(verdict).Status != "ok" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_ = json.NewEncoder(w).Encode(shared) // The client may have gone.
	})
	server := &http.Server{Handler: mux, ReadTimeout: healthTimeout, WriteTimeout: 2 * healthTimeout}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// check leaves errors' text out, since anyone who can reach the port may ask.
func (h *health) check(ctx context.Context) verdict {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	v := verdict{"ok", map[string]outboxStatus{}}
	for schema, f := range h.forwarders {
		stats, err := f.Stats(ctx)
		if err != nil {
			v.Status = "unreachable"
			return v
		}
		if v.Outboxes[schema] = outboxStatusOf(stats); stats.OldestDue > h.maxLag {
			v.Status = "lagging"
		}
	}
	return v
}
