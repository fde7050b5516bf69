package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"
	"golang.org/x/sync/singleflight"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/telemetry"
)

const (
	healthPath    = "/healthz"
	metricsPath   = "/metrics"
	healthTimeout = 5 * time.Second
)

// health judges forwarders by their outboxes, so it cannot be well while
// messages stand still, whatever the cause.
type health struct {
	listener net.Listener
	admin    *admin.Admin
	registry *prometheus.Registry
	// service, if set, is the one whose destinations count.
	service string
	maxLag  time.Duration
	probes  singleflight.Group // Concurrent requests share one count.
}

type verdict struct {
	Status   string                  `json:"status"`
	Outboxes map[string]outboxStatus `json:"outboxes"`
}

// listen also has this process's metrics collected from now on.
func listen(ctx context.Context, e *env, address string, schemas []string, maxLag time.Duration) (h *health, err error) {
	h = &health{registry: prometheus.NewRegistry(), service: e.config.Service, maxLag: maxLag}
	if h.admin, err = admin.New(ctx, e.pool, admin.Config{Schemas: schemas}); err != nil {
		return nil, err
	}
	h.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	reader, err := exporter.New(exporter.WithRegisterer(h.registry))
	if err != nil {
		return nil, err
	}
	otel.SetMeterProvider(metric.NewMeterProvider(metric.WithReader(reader)))
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { e.warn(err) }))
	if h.listener, err = net.Listen("tcp", address); err != nil {
		return nil, err
	}
	e.opened = append(e.opened, h.listener)
	return h, nil
}

func (h *health) serve(ctx context.Context) error {
	defer telemetry.Observe(func(context.Context) ([]telemetry.Level, error) {
		o, err := h.count(ctx)
		var levels []telemetry.Level
		for _, p := range o.Places {
			levels = append(levels, telemetry.Level{
				System: "pgmill.outbox", Name: p.Schema + "/" + p.Name, Backlog: p.Backlog(), Oldest: p.Oldest,
				SetAside: map[telemetry.Aside]int64{telemetry.Parked: p.Counts[admin.Parked]},
			})
		}
		return levels, err
	})()
	mux := http.NewServeMux()
	mux.Handle("GET "+metricsPath, promhttp.HandlerFor(h.registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET "+healthPath, func(w http.ResponseWriter, _ *http.Request) {
		v := h.check(ctx)
		w.Header().Set("Content-Type", "application/json")
		if v.Status != "ok" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_ = json.NewEncoder(w).Encode(v) // The client may have gone.
	})
	server := &http.Server{Handler: mux, ReadTimeout: healthTimeout, WriteTimeout: 2 * healthTimeout}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(h.listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// count counts the outboxes, or fails.
func (h *health) count(ctx context.Context) (admin.Overview, error) {
	shared, err, _ := h.probes.Do("", func() (any, error) {
		ctx, cancel := context.WithTimeout(ctx, healthTimeout)
		defer cancel()
		o, err := h.admin.Overview(ctx, admin.Filter{Store: admin.Outbox})
		for _, p := range o.Problems {
			err = errors.Join(err, p.Err)
		}
		if err != nil {
			return admin.Overview{}, err
		}
		o.Places = slices.DeleteFunc(o.Places, func(p admin.Place) bool { return h.service != "" && cmp.Or(p.Service, h.service) != h.service })
		return o, nil
	})
	return shared.(admin.Overview), err
}

// check leaves errors' text out, since anyone who can reach the port may ask.
func (h *health) check(ctx context.Context) verdict {
	v := verdict{"ok", map[string]outboxStatus{}}
	o, err := h.count(ctx)
	if err != nil {
		v.Status = "unreachable"
	}
	for _, schema := range o.Schemas {
		if v.Outboxes[schema] = outboxStatusOf(o, schema); v.Outboxes[schema].Lag > secondsOf(h.maxLag) {
			v.Status = "lagging"
		}
	}
	return v
}
