package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/schema"
)

type (
	// Pause is something that is paused, or is to be.
	//
	//	Kind, Name   what it is
	//	Schema       where; if empty, every schema that has the name
	//	By           who paused it; the default is the database role
	//	At           when it was paused
	Pause = entries.Pause
	// PauseKind is a kind of thing that can be paused.
	PauseKind = entries.PauseKind
)

// The kinds of thing that can be paused.
const (
	// PauseQueue takes the name of a queue or of its service.
	PauseQueue = entries.PauseQueue
	// PauseDestination takes a name such as "default", for every service, or "billing/default".
	PauseDestination = entries.PauseDestination
	// PauseCommand takes a command's topic.
	PauseCommand = entries.PauseCommand
	// PauseSchedule takes a schedule's name.
	PauseSchedule = entries.PauseSchedule
)

// Pauses returns what is paused. If a part of the database cannot be read, it
// returns what it found in the rest with the error.
func (a *Admin) Pauses(ctx context.Context) ([]Pause, error) {
	set, err := a.open(ctx, Filter{Store: Intents})
	if err != nil {
		return nil, err
	}
	return set.Pauses, errors.Join(set.Errors()...)
}

// Pause stops every replica from starting new work on something until it is
// resumed, across restarts too. Work in hand finishes, and no attempt is used.
// A name that the database does not know gives [ErrNotFound].
func (a *Admin) Pause(ctx context.Context, p Pause) error {
	set, targets, err := a.resolve(ctx, p)
	if err == nil && len(targets) == 0 {
		return notFound(set, string(p.Kind), p.Name)
	}
	for _, t := range targets {
		_, failed := set.InEach(ctx, t.in, `insert into {{schema}}.pauses (kind, name, paused_by)
			values ($1::text, $2::text, coalesce(nullif($3::text, ''), current_user)) on conflict do nothing`, string(p.Kind), t.Name, failure.Storable(p.By))
		err = errors.Join(err, failed)
	}
	return err
}

// Resume undoes [Admin.Pause]. It does nothing to what is not paused.
func (a *Admin) Resume(ctx context.Context, p Pause) error {
	set, targets, err := a.resolve(ctx, p)
	if err != nil {
		return err
	}
	var resumed int64
	// What was paused under this very name may be known no longer.
	for _, t := range append(targets, target{p.Schema, failure.Storable(p.Name)}) {
		// A destination may have been paused for one service, and is resumed for all.
		n, failed := set.InEach(ctx, t.in, `delete from {{schema}}.pauses
			where kind = $1::text and (name = $2::text or kind = 'destination' and split_part(name, '/', 2) = $2::text)`, string(p.Kind), t.Name)
		resumed, err = resumed+n, errors.Join(err, failed)
	}
	_, shared, _ := strings.Cut(p.Name, "/")
	switch {
	case err == nil && resumed == 0 && len(targets) == 0:
		return notFound(set, string(p.Kind), p.Name)
	case err == nil && p.Kind == PauseDestination && set.IsPaused(p.Schema, p.Kind, shared):
		return failure.Config("Name", "destination %.100q is paused for every service; resume it under that name", shared)
	}
	return err
}

// target is a name under which a schema's replicas look for a pause.
type target struct{ Schema, Name string }

func (t target) in(schemaName string) bool { return cmp.Or(t.Schema, schemaName) == schemaName }

// knownSQL finds the names of a kind that $1 stands for. Package service puts its
// name before those of its schedules.
var knownSQL = map[PauseKind]string{
	PauseQueue: `select {{name}}, coalesce(pgmq_queue, name) from {{schema}}.services where $1::text in (name, pgmq_queue)
		union select {{name}}, $1::text where exists (select from {{schema}}.handlers where service = $1::text)
			and not exists (select from {{schema}}.services where name = $1::text)`,
	PauseDestination: `select distinct {{name}}, $1::text from {{schema}}.destinations where $1::text in (name, service || '/' || name)`,
	PauseCommand: `select {{name}}, $1::text where exists (select from {{schema}}.intent_handlers where topic = $1::text)
		or exists (select from {{schema}}.intent_schedules where topic = $1::text)
		or exists (select from {{schema}}.intents where topic = $1::text) or exists (select from {{schema}}.intent_timers where topic = $1::text)`,
	PauseSchedule: `select {{name}}, name from {{schema}}.intent_schedules where $1::text in (name, substr(name, strpos(name, '/') + 1))`,
}

// resolve returns where a pause must be recorded to take effect.
func (a *Admin) resolve(ctx context.Context, p Pause) (*entries.Set, []target, error) {
	if knownSQL[p.Kind] == "" {
		return nil, nil, failure.Config("Kind", "%.64q is not one of %q", p.Kind, slices.Sorted(maps.Keys(knownSQL)))
	}
	set, err := a.open(ctx, Filter{Store: Queue})
	if err != nil {
		return nil, nil, err
	}
	if len(set.Schemas) == 0 {
		return nil, nil, cmp.Or(errors.Join(set.Errors()...), fmt.Errorf("%w: pauses are kept in pgmill's schema; run `pgmill migrate`", schema.ErrNotMigrated))
	}
	var errs []error
	targets, err := entries.FromEach[target](ctx, set, &errs, knownSQL[p.Kind], failure.Storable(p.Name))
	isQueue := func(q entries.PGMQQueue) bool { return q.String() == p.Name && q.Queue != pgmq.Unrouted }
	if len(targets) == 0 && p.Kind == PauseQueue && slices.ContainsFunc(set.Queues, isQueue) {
		// Its reader has not said which schema it looks in.
		targets = []target{{p.Schema, p.Name}}
	}
	targets = slices.DeleteFunc(targets, func(t target) bool { return cmp.Or(p.Schema, t.Schema) != t.Schema })
	if len(targets) == 0 {
		err = errors.Join(append(errs, err)...)
	}
	return set, targets, err
}
