package service

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/transport"
)

var asides = map[admin.State]telemetry.Aside{
	admin.Parked: telemetry.Parked, admin.Dead: telemetry.DeadLetter, admin.Kept: telemetry.Kept, admin.Unrouted: telemetry.Unrouted,
}

// levels reads the gauges: of what is the service's own, and of what is nobody's yet.
func (s *Service) levels(ctx context.Context) (levels []telemetry.Level, err error) {
	a, err := admin.New(ctx, s.pool, admin.Config{Schemas: schemasOf(&s.config)})
	if err != nil {
		return nil, err
	}
	add := func(p admin.Place) {
		system, name := s.placeName(p)
		// The sql transport's log and queue are one place.
		i := slices.IndexFunc(levels, func(l telemetry.Level) bool { return l.System == system && l.Name == name })
		if i < 0 {
			i, levels = len(levels), append(levels, telemetry.Level{System: system, Name: name, SetAside: map[telemetry.Aside]int64{}})
		}
		l := &levels[i]
		l.Backlog, l.Oldest = l.Backlog+p.Backlog(), max(l.Oldest, p.Oldest)
		for state, as := range asides {
			l.SetAside[as] += p.Counts[state]
		}
	}
	read := func(f admin.Filter, wanted func(admin.Place) bool) {
		overview, failed := a.Overview(ctx, f)
		err = errors.Join(err, failed)
		for _, p := range overview.Places {
			if wanted(p) {
				add(p)
			}
		}
	}

	own := s.config.Service
	read(admin.Filter{Service: own}, func(p admin.Place) bool { return p.Store != admin.Intents && p.Service == own })
	read(admin.Filter{Store: admin.Intents, Schema: s.config.Intents.Schema}, func(p admin.Place) bool { return p.Service == "" || p.Service == own })
	if own != "" {
		read(admin.Filter{States: []admin.State{admin.Unrouted}}, func(p admin.Place) bool {
			return p.Counts[admin.Unrouted] > 0 && (p.Service == "" || p.Name == pgmq.Unrouted.String())
		})
	}
	// A command with nothing waiting is reported too, so that an alert can end.
	for topic := range s.registry.commands {
		add(admin.Place{Store: admin.Intents, Name: topic})
	}
	return levels, err
}

// placeName returns what traces and the other metrics call a place. A destination
// has the service's name before its own, since each module of a process has a "default".
func (s *Service) placeName(p admin.Place) (system, name string) {
	switch {
	case p.Store == admin.Outbox:
		return "pgmill.outbox", s.own(strings.TrimPrefix(p.Name, s.config.Service+"/"))
	case p.Store == admin.Intents:
		return "pgmill.intents", p.Name
	case p.Schema == "":
		return "pgmq", p.Name
	case s.transport.Name() == transport.AMQP:
		return "rabbitmq", p.Name
	}
	return "pgmill." + s.transport.Name(), p.Name
}
