package main

import (
	"context"
	"os/user"

	"github.com/pgmill/pgmill/admin"
)

// pausing names one thing to pause or resume.
type pausing struct {
	Queue       given `arg:"" optional:"" help:"A queue, or its service."`
	Destination given `placeholder:"NAME" help:"An outbox's destination, such as default or billing/default."`
	Command     given `placeholder:"TOPIC" help:"A command."`
	Schedule    given `placeholder:"NAME" help:"A recurring command's schedule."`
}

type (
	pauseCmd  struct{ pausing }
	resumeCmd struct{ pausing }
)

func (c pauseCmd) Run(ctx context.Context, e *env) error {
	return c.change(ctx, e, (*admin.Admin).Pause, "Paused", "was paused already")
}

func (c resumeCmd) Run(ctx context.Context, e *env) error {
	return c.change(ctx, e, (*admin.Admin).Resume, "Resumed", "was not paused")
}

func (c pausing) change(ctx context.Context, e *env, do func(*admin.Admin, context.Context, admin.Pause) error, past, needless string) error {
	var named []admin.Pause
	for kind, name := range map[admin.PauseKind]given{
		admin.PauseQueue: c.Queue, admin.PauseDestination: c.Destination, admin.PauseCommand: c.Command, admin.PauseSchedule: c.Schedule,
	} {
		if name != "" {
			named = append(named, admin.Pause{Kind: kind, Name: string(name)})
		}
	}
	if len(named) != 1 {
		return usage("name one queue, or give one of --destination, --command and --schedule")
	}
	p := named[0]
	if who, err := user.Current(); err == nil {
		p.By = who.Username
	}
	a, err := e.admin(ctx, quickly)
	if err != nil {
		return err
	}
	before, beforeErr := a.Pauses(ctx)
	if err := do(a, ctx, p); err != nil {
		return err
	}
	after, afterErr := a.Pauses(ctx)
	changed := beforeErr != nil || afterErr != nil || len(before) != len(after)
	return e.result(map[string]any{"kind": p.Kind, "name": p.Name, "changed": changed}, func() {
		if changed {
			e.say("%s %s %s.", past, p.Kind, oneLine(p.Name))
		} else {
			e.say("The %s %s %s.", p.Kind, oneLine(p.Name), needless)
		}
	})
}
