package intentstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// lookAtSchedulesEvery bounds the time until a resumed or unblocked schedule is noticed.
const lookAtSchedulesEvery = 200 * time.Millisecond

// The scheduler dispatches the occurrences of a runner's schedules. It has no
// leader: whichever runner moves a schedule's next_at on records the occurrence,
// in the same statement.
type scheduler struct {
	runner *Runner

	mu       sync.Mutex // Guards declared.
	declared []*declaration
}

func (s *scheduler) declare(d *declaration) error {
	r := s.runner
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.ContainsFunc(s.declared, func(other *declaration) bool { return other.name == d.name }) {
		return failure.Config("Name", "this runner has a schedule called %.64q already", d.name)
	}
	if !r.enter() {
		return failure.ErrClosed
	}
	defer r.work.Done()
	// An outage is waited out by run. A refusal, as for a missing grant, would only repeat.
	if _, err := s.step([]*declaration{d}); isRefusal(err) {
		return fmt.Errorf("intentstore: %w", err)
	}
	if s.declared = append(s.declared, d); len(s.declared) == 1 {
		r.work.Go(s.run)
	}
	return nil
}

func (s *scheduler) run() {
	r := s.runner
	outage := retry.Outage{Logger: r.logger, What: "dispatch recurring commands"}
	for wait := time.Duration(0); retry.Sleep(r.ctx, wait); {
		s.mu.Lock()
		declared := s.declared
		s.mu.Unlock()
		var err error
		if wait, err = s.step(declared); err == nil {
			outage.Over()
		} else if r.ctx.Err() == nil {
			wait = max(wait, outage.Failed(err))
		}
	}
}

// standing is a schedule's row, as one of its declarations sees it.
type standing struct {
	// Now is the database's time.
	Now time.Time
	// Version is nil if there is no row.
	Version *string
	NextAt  time.Time
	// Outranked says that a live runner has a newer declaration.
	Outranked bool
	// Unseen says that it is time to show that the schedule is still declared.
	Unseen bool
	Held   bool
}

func (s *Store) standingSQL() string {
	return `
	select now() + coalesce(s.clock_ahead, '0'), s.version, coalesce(s.next_at, now()),
		coalesce(d.version = any (s.superseded) and s.seen_at > now() - ` + intents.Alive + `, false),
		coalesce(s.seen_at < now() - ` + intents.Alive + ` / 5, false), ` + intents.ScheduleHeld(s.schema) + `
	from unnest($1::text[], $2::text[]) with ordinality as d (name, version, place)
	left join {{schema}}.intent_schedules s on s.name = d.name
	order by d.place`
}

// declareSQL writes version $2 of a schedule, if the row is missing or still has
// version $7. An occurrence that is overdue stays so.
const declareSQL = `
	insert into {{schema}}.intent_schedules as s (name, version, spec, zone, topic, next_at)
	values ($1::text, $2::text, $3::text, $4::text, $5::text, $6::text::timestamptz)
	on conflict (name) do update
	set version = excluded.version, spec = excluded.spec, zone = excluded.zone, topic = excluded.topic, seen_at = now(),
		superseded = (s.version || array_remove(s.superseded, excluded.version))[1:32],
		next_at = case when (s.spec, s.zone) = (excluded.spec, excluded.zone) or s.next_at <= now() + s.clock_ahead
			then s.next_at else excluded.next_at end
	where s.version = $7::text`

const seenSQL = `update {{schema}}.intent_schedules set seen_at = now() where name = $1::text and version = $2::text`

// fireSQL takes the arguments of recordSQL, and then its own.
func (s *Store) fireSQL() string {
	return `
	with fired as (
		update {{schema}}.intent_schedules s
		set last_id = ($1::text[])[1], last_at = $17::text::timestamptz, next_at = $18::text::timestamptz, seen_at = now()
		where s.name = $14::text and s.version = $15::text and s.next_at = $16::text::timestamptz and not ` + intents.ScheduleHeld(s.schema) + `
		returning 1
	)` + recordSQL + ` from fired`
}

// step does what each schedule needs now, and returns how long to wait for the next step.
func (s *scheduler) step(declared []*declaration) (wait time.Duration, err error) {
	store, ctx := s.runner.store, briefly(s.runner.ctx)
	names, versions := make([]string, len(declared)), make([]string, len(declared))
	for i, d := range declared {
		names[i], versions[i] = d.name, d.version
	}
	var standings []standing
	b := sidepool.NewBatch()
	b.Queue(store.sql(store.standingSQL()), names, versions).Query(collect(&standings, pgx.RowToStructByPos[standing]))
	if err := store.send(ctx, b); err != nil {
		return 0, err
	}
	wait = lookAtSchedulesEvery
	for i, row := range standings {
		next, failed := store.tend(ctx, declared[i], row)
		if failed != nil {
			err = errors.Join(err, fmt.Errorf("schedule %.64q: %w", names[i], failed))
		}
		if next.After(row.Now) {
			wait = min(wait, next.Sub(row.Now))
		}
	}
	return wait, err
}

// tend declares, fires or renews one schedule, and returns its next occurrence.
func (s *Store) tend(ctx context.Context, d *declaration, row standing) (next time.Time, err error) {
	next, b := row.NextAt, sidepool.NewBatch()
	switch {
	case row.Outranked:
	case row.Version == nil || *row.Version != d.version:
		next = d.next(row.Now)
		_, err = s.write(ctx, b, declareSQL, d.name, d.version, d.spec, d.zone.String(), d.command.Topic, timestamp(next), row.Version)
	case !row.NextAt.After(row.Now) && !row.Held:
		at := d.latest(row.NextAt, row.Now)
		next = d.next(at)
		occurrence := recording{commands: []Command{d.occurrence(at)}}
		args := append(occurrence.args(), d.name, d.version, timestamp(row.NextAt), timestamp(at), timestamp(next))
		var fired int
		if fired, err = s.write(ctx, b, s.fireSQL(), args...); fired > 0 {
			s.announce(ctx)
		}
	case row.Unseen:
		_, err = s.write(ctx, b, seenSQL, d.name, d.version)
	}
	return next, err
}
