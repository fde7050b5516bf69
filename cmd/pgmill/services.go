package main

import (
	"context"
	"strings"

	"github.com/pgmill/pgmill/admin"
)

// lookUp connects and calls read, whose error is only a warning if it found something.
func lookUp[T any](ctx context.Context, e *env, read func(*admin.Admin, context.Context) ([]T, error)) (*admin.Admin, []T, error) {
	a, err := e.admin(ctx, quickly)
	if err != nil {
		return nil, nil, err
	}
	found, err := read(a, ctx)
	if len(found) == 0 {
		return a, nil, err
	}
	e.warn(err)
	return a, found, nil
}

type servicesCmd struct{}

type serviceLine struct {
	Schema        string   `json:"schema"`
	Name          string   `json:"name"`
	Transport     string   `json:"transport"`
	Queue         string   `json:"queue"`
	Paused        bool     `json:"paused"`
	Replicas      []string `json:"replicas"`
	Handlers      []string `json:"handlers"`
	Subscriptions []string `json:"subscriptions"`
	Destinations  []string `json:"destinations"`
}

func each[T any](list []T, name func(T) string) []string {
	names := make([]string, len(list))
	for i, item := range list {
		names[i] = name(item)
	}
	return names
}

func (servicesCmd) Run(ctx context.Context, e *env) error {
	_, found, err := lookUp(ctx, e, (*admin.Admin).Services)
	if err != nil {
		return err
	}
	all, rows := []serviceLine{}, table{{"SERVICE", "TRANSPORT", "QUEUE", "REPLICAS", "DESTINATIONS", "SUBSCRIPTIONS", "HANDLERS"}}
	for _, s := range found {
		l := serviceLine{
			s.Schema, s.Name, s.Transport, s.Queue, s.Paused, each(s.Replicas, func(r admin.Replica) string { return r.Host }),
			distinct(each(s.Handlers, func(h admin.Handler) string { return when(!h.Gone, h.Name) })),
			orEmpty(s.Subscriptions), each(s.Destinations, func(d admin.Destination) string { return d.Name }),
		}
		all = append(all, l)
		rows.add(l.Name, l.Transport, l.Queue+when(l.Paused, " (paused)"), len(l.Replicas),
			strings.Join(l.Destinations, " "), strings.Join(l.Subscriptions, " "), strings.Join(l.Handlers, ", "))
	}
	return e.result(map[string][]serviceLine{"services": all}, func() { e.tableOr(rows, "Found no services.") })
}
