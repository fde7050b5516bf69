package admin

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
)

// Schedule is a recurring command.
type Schedule struct {
	Schema, Name string
	// Spec says when it runs, in the time zone Zone. Topic is the command's name.
	Spec, Zone, Topic string
	// Next is when it runs next. Last is when it last did, or zero.
	Next, Last time.Time
	// LastID is the message id of the last occurrence, for [Admin.Story].
	LastID string
	// Declared says that a running replica has it. Otherwise it does not run.
	Declared bool
	Paused   bool
}

// Schedules returns every schedule, by schema and name. If a part of the database
// cannot be read, it returns what it found in the rest with the error.
func (a *Admin) Schedules(ctx context.Context) ([]Schedule, error) {
	return fromEach[Schedule](ctx, a, `select {{name}}, name, spec, zone, topic, least(next_at, '9999-12-31Z'),
		coalesce(last_at, '0001-01-01Z'), coalesce(last_id, ''), seen_at > now() - `+intents.Alive+`, `+pausedSQL(PauseSchedule, "s.name")+`
		from {{schema}}.intent_schedules as s order by name`)
}

// RunSchedule brings forward the next occurrence of a schedule, by its Schema and Name.
func (a *Admin) RunSchedule(ctx context.Context, s Schedule) error {
	set, err := a.open(ctx, Filter{Store: Intents})
	if err != nil {
		return err
	}
	n, err := set.InEach(ctx, func(name string) bool { return cmp.Or(s.Schema, name) == name },
		`update {{schema}}.intent_schedules set next_at = least(next_at, now() + clock_ahead) where name = $1::text`, failure.Storable(s.Name))
	if err == nil && n == 0 {
		return notFound(set, "schedule", s.Name)
	}
	return err
}

// Command is a command that running replicas handle. Those that none handles are
// among the places and problems of an [Overview], as long as any wait.
type Command struct {
	Schema, Topic string
	Replicas      int
	Paused        bool
}

// Commands returns the commands that are handled, by schema and topic. If a part of
// the database cannot be read, it returns what it found in the rest with the error.
func (a *Admin) Commands(ctx context.Context) ([]Command, error) {
	return fromEach[Command](ctx, a, `select {{name}}, topic, count(*), `+pausedSQL(PauseCommand, "h.topic")+`
		from {{schema}}.intent_handlers as h where handles and seen_at > now() - `+intents.Alive+` group by topic order by topic`)
}

func pausedSQL(kind PauseKind, name string) string {
	return name + ` in (select pause.name from {{schema}}.pauses as pause where pause.kind = '` + string(kind) + `')`
}

func fromEach[T any](ctx context.Context, a *Admin, query string) ([]T, error) {
	set, err := a.open(ctx, Filter{Store: Intents})
	if err != nil {
		return nil, err
	}
	errs := set.Errors()
	found, err := entries.FromEach[T](ctx, set, &errs, query)
	return found, errors.Join(append(errs, err)...)
}
