package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/display"
)

// parseChange returns the change that the address names.
func (r *request) parseChange() (change, error) {
	do, schema, name := r.Param("do"), r.Param("schema"), r.Param("name")
	pause := admin.Pause{Kind: admin.PauseKind(r.Param("kind")), Schema: schema, Name: name, By: r.who()}
	switch do {
	case "pause":
		return single(func(ctx context.Context) error { return r.admin.Pause(ctx, pause) },
			"Paused %s “%s”. Work in hand finishes, and nothing new starts.", pause.Kind, clip(name)), nil
	case "resume":
		return single(func(ctx context.Context) error { return r.admin.Resume(ctx, pause) }, "Resumed %s “%s”.", pause.Kind, clip(name)), nil
	case "run-schedule":
		return r.runSchedule(admin.Schedule{Schema: schema, Name: name}), nil
	case "remove-destination":
		return r.removeDestination(admin.Destination{Schema: schema, Service: r.Param("service"), Name: name}), nil
	case "release-queue":
		return r.releaseQueue(name), nil
	case "replay":
		return r.replay()
	}
	if v := verbOf(admin.Verb(do)); v.Verb != "" {
		return r.verbChange(v)
	}
	return change{}, refuse(http.StatusBadRequest, "There is no change called %.64q.", do)
}

// single is a change to one thing.
func single(run func(context.Context) error, outcome string, args ...any) change {
	return change{
		outcome: func(admin.Result) string { return fmt.Sprintf(outcome, args...) },
		run: func(ctx context.Context, _ func(admin.Result)) (admin.Result, error) {
			// It goes on if the user leaves, so that the log says what came of it.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
			defer cancel()
			if err := run(ctx); err != nil {
				return admin.Result{}, err
			}
			return admin.Result{Changed: 1}, nil
		},
	}
}

func (r *request) runSchedule(s admin.Schedule) change {
	c := single(func(ctx context.Context) error { return r.admin.RunSchedule(ctx, s) }, "Schedule “%s” is due now.", clip(s.Name))
	c.ask = func(context.Context) (question, error) {
		return question{Heading: "Run “" + clip(s.Name) + "” now?", Text: "Its next run is brought forward to now.", Yes: "Run now"}, nil
	}
	return c
}

func (r *request) removeDestination(d admin.Destination) change {
	name := clip(d.FullName())
	c := single(func(ctx context.Context) error { return r.admin.RemoveDestination(ctx, d) }, "Removed destination “%s”.", name)
	c.destroys = true
	c.ask = func(ctx context.Context) (question, error) {
		all, err := r.admin.Destinations(ctx)
		i := slices.IndexFunc(all, func(o admin.Destination) bool { return o.Schema == d.Schema && o.FullName() == d.FullName() })
		if i < 0 {
			return question{}, cmp.Or(err, refuse(http.StatusNotFound, "There is no destination “%s”.", name))
		}
		waiting, err := r.counted(ctx, admin.Filter{Store: admin.Outbox, Schema: d.Schema, Place: all[i].Place, Service: d.Service})
		return question{
			Heading: "Remove destination “" + name + "”?", Yes: "Remove destination",
			Text: "It has " + waiting + " waiting, which will never reach it. This cannot be undone.",
		}, err
	}
	return c
}

func (r *request) releaseQueue(name string) change {
	c := single(func(ctx context.Context) error { return r.admin.ReleaseQueue(ctx, name) }, "Released queue “%s”.", clip(name))
	c.destroys = true
	c.ask = func(ctx context.Context) (question, error) {
		kept, err := r.counted(ctx, admin.Filter{Store: admin.Queue, Place: name})
		return question{
			Heading: "Release queue “" + clip(name) + "”?", Yes: "Release queue",
			Text: "This is for a service that is gone for good. The queue keeps its " + kept + ", but its subscriptions end, so later events do not reach it.",
		}, err
	}
	return c
}

// counted says how many messages match.
func (r *request) counted(ctx context.Context, f admin.Filter) (string, error) {
	count, err := r.admin.Count(ctx, f)
	r.warn(count.Errors...)
	return about(count.Estimated) + counted(count.Total, "message"), err
}

func (r *request) replay() (c change, err error) {
	replay := admin.Replay{Service: r.Param("service"), Schema: r.Param("schema"), Topics: r.query["topic"], Handlers: r.query["handler"]}
	replay.Since, replay.Before, err = r.period()
	c.run = func(ctx context.Context, progress func(admin.Result)) (admin.Result, error) {
		return r.admin.Replay(ctx, replay, progress)
	}
	c.outcome = func(result admin.Result) string {
		return fmt.Sprintf("Queued %s for “%s”.", counted(result.Changed, "event"), clip(replay.Service))
	}
	c.ask = func(ctx context.Context) (question, error) {
		q := question{Terms: terms(admin.Filter{
			Service: replay.Service, Topic: strings.Join(replay.Topics, ", "), Handler: strings.Join(replay.Handlers, ", "), Since: replay.Since, Before: replay.Before,
		})}
		counting, cancel := context.WithTimeout(ctx, r.patience)
		defer cancel()
		dry := replay
		dry.DryRun = true
		result, err := r.admin.Replay(counting, dry, nil)
		what := counted(result.Changed, "event")
		switch {
		case err != nil && counting.Err() != nil && ctx.Err() == nil:
			what, err = "all that match", nil
			q.Text = "There was no time to count them all, but they are at least " + number(result.Changed) + ". "
		case result.Changed == 0 && result.Skipped > 0:
			q.Heading, q.Text = "Nothing to replay", "Its handlers were there when these events were published. Choose a handler to give them to it anyway."
			return q, err
		case result.Changed == 0:
			q.Heading, q.Text = "Nothing to replay", "No archive, outbox or log still has such events."
			return q, err
		}
		q.Heading, q.Yes = "Replay "+what+"?", "Replay "+what
		q.Text += "Events join the end of this service's queue, oldest first. No other service sees them, and the inbox drops what a handler has applied."
		return q, err
	}
	return c, err
}

// clip keeps a name short enough for a sentence.
func clip(name string) string { return display.Clip(name, 100) }
