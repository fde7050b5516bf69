package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pgmill/pgmill/admin"
)

type destinationsCmd struct {
	List   destinationsListCmd   `cmd:"" default:"1" help:"List them. This is the default."`
	Remove destinationsRemoveCmd `cmd:"" help:"Take a destination away, and give up on the rows that wait for it."`
}

type destinationsListCmd struct{}

// destination is an admin.Destination with its names in JSON.
type destination struct {
	Schema  string    `json:"schema"`
	Service string    `json:"service"`
	Name    string    `json:"name"`
	Place   string    `json:"place"`
	Served  bool      `json:"served"`
	SeenAt  time.Time `json:"seenAt"`
	Paused  bool      `json:"paused"`
}

func (destinationsListCmd) Run(ctx context.Context, e *env) error {
	_, found, err := lookUp(ctx, e, (*admin.Admin).Destinations)
	if err != nil {
		return err
	}
	all, rows := []destination{}, table{{"DESTINATION", "SCHEMA", "STATE", "LAST SERVED"}}
	for _, d := range found {
		all = append(all, destination(d))
		rows.add(d.FullName(), d.Schema, cmp.Or(when(d.Paused, "paused"), when(d.Served, "served"), "no forwarder has it"), stamp(d.SeenAt))
	}
	return e.result(map[string][]destination{"destinations": all}, func() { e.tableOr(rows, "Found no destinations.") })
}

type destinationsRemoveCmd struct {
	Name given `arg:"" help:"The destination, as it is listed."`
	consent
}

func (c destinationsRemoveCmd) Run(ctx context.Context, e *env) error {
	a, found, err := lookUp(ctx, e, (*admin.Admin).Destinations)
	if err != nil {
		return err
	}
	name := string(c.Name)
	exact := slices.ContainsFunc(found, func(d admin.Destination) bool { return d.FullName() == name })
	found = slices.DeleteFunc(found, func(d admin.Destination) bool { return d.FullName() != name && (exact || d.Name != name) })
	switch {
	case len(found) == 0:
		return fmt.Errorf("no destination is called %.100q; see pgmill destinations", name)
	case len(found) > 1:
		return usage("%d destinations are called %.100q; give its service before a /, or its --schema", len(found), name)
	}
	d := found[0]
	waiting, err := a.Count(ctx, admin.Filter{Store: admin.Outbox, Schema: d.Schema, Place: d.Place})
	if err == nil && !d.Served {
		err = c.confirm(ctx, e.terminal, fmt.Sprintf("take away %s for good, with %s%s waiting for it",
			oneLine(d.FullName()), when(waiting.Estimated, "about "), counted(waiting.Total, "row")))
	}
	if err == nil {
		err = a.RemoveDestination(ctx, d)
	}
	if err != nil {
		return err
	}
	return e.result(map[string]string{"removed": d.FullName()}, func() { e.say("Removed destination %s.", oneLine(d.FullName())) })
}
