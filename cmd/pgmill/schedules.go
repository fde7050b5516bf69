package main

import (
	"cmp"
	"context"
	"time"

	"github.com/pgmill/pgmill/admin"
)

type schedulesCmd struct {
	List schedulesListCmd `cmd:"" default:"1" help:"List them. This is the default."`
	Run  schedulesRunCmd  `cmd:"" help:"Bring forward a schedule's next run to now."`
}

type schedulesListCmd struct{}

// schedule is an admin.Schedule with its names in JSON.
type schedule struct {
	Schema   string    `json:"schema"`
	Name     string    `json:"name"`
	Spec     string    `json:"spec"`
	Zone     string    `json:"zone"`
	Topic    string    `json:"topic"`
	Next     time.Time `json:"next"`
	Last     time.Time `json:"last,omitzero"`
	LastID   string    `json:"lastId,omitzero"`
	Declared bool      `json:"declared"`
	Paused   bool      `json:"paused"`
}

func (schedulesListCmd) Run(ctx context.Context, e *env) error {
	_, found, err := lookUp(ctx, e, (*admin.Admin).Schedules)
	if err != nil {
		return err
	}
	all, rows := []schedule{}, table{{"SCHEDULE", "SPEC", "ZONE", "COMMAND", "NEXT", "LAST", "STATE"}}
	for _, s := range found {
		all = append(all, schedule(s))
		rows.add(s.Name, s.Spec, s.Zone, s.Topic, stamp(s.Next), stamp(s.Last), cmp.Or(when(s.Paused, "paused"), when(s.Declared, "active"), "no replica has it"))
	}
	return e.result(map[string][]schedule{"schedules": all}, func() { e.tableOr(rows, "Found no schedules.") })
}

type schedulesRunCmd struct {
	Name given `arg:"" help:"The schedule's name, as it is listed."`
}

func (c schedulesRunCmd) Run(ctx context.Context, e *env) error {
	a, err := e.admin(ctx, quickly)
	if err == nil {
		err = a.RunSchedule(ctx, admin.Schedule{Name: string(c.Name)})
	}
	if err != nil {
		return err
	}
	return e.result(map[string]given{"due": c.Name}, func() { e.say("Schedule %s is due.", oneLine(string(c.Name))) })
}
