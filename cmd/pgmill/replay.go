package main

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"

	"github.com/pgmill/pgmill/admin"
)

type replayCmd struct {
	Service given   `placeholder:"NAME" help:"The service that gets the events. The default is the config's."`
	Topic   []given `placeholder:"TOPIC" sep:"none" help:"A topic to replay. Repeat it for several. The default is all that the service handles."`
	Handler []given `placeholder:"NAME" sep:"none" help:"A handler that gets them. The default is those that are newer than each event."`
	Since   moment  `placeholder:"TIME" help:"Only events published since this time or age."`
	Before  moment  `placeholder:"TIME" help:"Only events published before this time or age."`
	DryRun  bool    `help:"Only count the events."`
}

func (c replayCmd) Run(ctx context.Context, e *env) error {
	r := admin.Replay{
		Service: cmp.Or(string(c.Service), e.ownQueue()), Topics: texts[string](c.Topic), Handlers: texts[string](c.Handler),
		Since: c.Since.Time, Before: c.Before.Time, DryRun: c.DryRun,
	}
	if r.Service == "" {
		return usage("name the service that gets the events, with --service or its --config")
	}
	a, err := e.admin(ctx, exactly)
	if err != nil {
		return err
	}
	past := cmp.Or(when(c.DryRun, "Would replay"), "Replayed")
	var queued atomic.Int64
	stop := e.progress(func() string { return past + " " + counted(queued.Load(), "event") })
	result, err := a.Replay(ctx, r, func(so admin.Result) { queued.Store(so.Changed) })
	stop()
	if err != nil && result.Changed > 0 {
		return fmt.Errorf("stopped after %s: %w", counted(result.Changed, "event"), err)
	} else if err != nil {
		return err
	}
	return e.result(map[string]int64{"replayed": result.Changed, "skipped": result.Skipped}, func() {
		e.say("%s %s to %s.", past, counted(result.Changed, "event"), oneLine(r.Service))
		if result.Skipped > 0 {
			e.say("Skipped %s that came after its handlers were added. Name a --handler to replay those too.", counted(result.Skipped, "event"))
		}
	})
}
