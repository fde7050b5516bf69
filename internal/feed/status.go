package feed

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// pauseCheckEvery is how long a feed trusts what it knows of Table.Paused, while
// it is paused or has jobs waiting. At other times its next claim finds out.
const pauseCheckEvery = 500 * time.Millisecond

// epoch identifies a run of a table's ids. It changes with everything that can
// take them back, but for setval: a failover, a truncation, a restarted identity,
// a table that is made again. It also changes with a mere restart or rewrite.
type epoch struct {
	server                       int64
	file, sequence, sequenceFile uint32
}

// status is what each scan and claim also learns about the table.
type status struct {
	epoch
	// drawn is the sequence's last value, or zero if the role may not read it.
	drawn            int64
	now              int64
	readOnly, paused bool
	secured          bool // Row-level security applies to the role.
}

func (f *Feed[T]) queueStatus(b *pgx.Batch, s *status) {
	query := f.sql.securedStatus
	if f.unsecured.Load() {
		query = f.sql.status
	}
	b.Queue(query).QueryRow(func(row pgx.Row) error {
		var hidden bool
		err := row.Scan(&s.server, &s.readOnly, &s.file, &s.sequence, &s.sequenceFile, &s.drawn, &s.now, &s.paused, &s.secured, &hidden)
		f.unsecured.Store(err == nil && !s.secured)
		// In these cases reading would go on without an error, and miss rows.
		switch {
		case err != nil:
		case s.readOnly:
			err = sidepool.ErrReadOnly
		case hidden:
			err = fmt.Errorf("row-level security may hide rows of %s; give the role a policy USING (true), or BYPASSRLS", f.Table.Name)
		}
		return err
	})
}

// outdatedSQL is true once the ids may have gone back since s, or rows may be hidden.
func (f *Feed[T]) outdatedSQL(s status) string {
	query := f.sql.secured
	if s.secured {
		query = f.sql.hidden
	}
	if s.sequence == 0 {
		return fmt.Sprintf(`%s or %s <> %d::oid`, query, f.sql.file, s.file)
	}
	// A table that is dropped takes its sequence along.
	query += fmt.Sprintf(` or pg_relation_filenode(%d::oid) is distinct from %d::oid`, s.sequence, s.sequenceFile)
	if s.drawn > 0 {
		query += fmt.Sprintf(` or coalesce(pg_sequence_last_value(%d::oid), 0) < %d`, s.sequence, s.drawn)
	}
	return query
}

// setPaused records what a statement has just said of Table.Paused.
func (f *Feed[T]) setPaused(paused bool) {
	if paused {
		f.handBackWaiting(nil)
	}
	f.outdated = f.outdated || f.paused && !paused
	f.paused, f.pauseSeen = paused, time.Now()
}

func (f *Feed[T]) nextPauseCheck() time.Time {
	if f.Table.Paused == "" || !f.paused && f.queue.Len() == 0 {
		return never
	}
	return f.pauseSeen.Add(pauseCheckEvery)
}

func (r *fetcher[T]) checkPause(ctx context.Context) error {
	var s status
	b := sidepool.NewBatch()
	r.queueStatus(b, &s)
	if err := r.DB.Send(ctx, b); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.setPaused(s.paused)
	return nil
}

// enter moves to another epoch, in which the ids in hand may mean other rows.
func (r *fetcher[T]) enter(ctx context.Context, s status) error {
	r.startOver(false)
	r.mu.Lock()
	r.handBackWaiting(nil)
	jobs := slices.Collect(maps.Values(r.jobs))
	for _, j := range jobs {
		// The new server may lack what its handler has committed.
		if j.server != s.server {
			r.interrupt(j, lease.ErrLost)
		}
	}
	r.mu.Unlock()
	if err := r.verify(ctx, jobs, true); err != nil {
		return err
	}
	r.status = s
	return nil
}

// verify disowns the jobs whose ids now belong to other rows, and if asked also
// those whose rows are gone.
func (r *fetcher[T]) verify(ctx context.Context, jobs []*Job[T], orGone bool) error {
	if len(jobs) == 0 {
		return nil
	}
	created, err := r.queryCreated(ctx, IDs(jobs))
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, j := range jobs {
		if at, exists := created[j.ID]; exists && at != j.created || !exists && orGone {
			r.disown(j)
		}
	}
	return nil
}

// disown forgets a job whose row no longer exists, which frees its id and its key.
// If it is running it is cancelled, and its outcome will not be recorded.
func (f *Feed[T]) disown(j *Job[T]) {
	if !f.owns(j) {
		return
	}
	f.interrupt(j, lease.ErrLost)
	if j.state == running {
		f.index.Finished(j.row.Key, f.clock.now())
		f.queue.Done(j.row.Key)
	}
	f.release(j, true)
}

func (f *Feed[T]) owns(j *Job[T]) bool { return f.jobs[j.ID] == j }
