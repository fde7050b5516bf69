package feed

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgmill/pgmill/internal/backlog"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// How long a claim waits for a lock before it starts again and skips locked
// rows: when it expects none, and when it expects other feeds' brief ones.
const aloneLockTimeout, sharedLockTimeout = 20 * time.Millisecond, 100 * time.Millisecond

// request is one claim on its way to the database and back.
type request[T any] struct {
	*Feed[T]
	contended, saturated bool

	jobs   map[int64]*Job[T] // The rows that it got, by id.
	status status
	faults map[int64]error // Why it could not get some others.
}

// send leases those of the rows that are free. If Postgres refuses because of
// some rows, it leases the others. It may get some even if it fails.
func (r *request[T]) send(ctx context.Context, rows []backlog.Row) (err error) {
	r.jobs, r.faults = make(map[int64]*Job[T], len(rows)), map[int64]error{}
	var cause error
	left := sidepool.Narrow(rows, func(part []backlog.Row) bool {
		if err != nil {
			return false
		}
		sent := time.Now()
		err = r.lease(ctx, part)
		// No row is to blame if the table is locked, missing or forbidden.
		code := pgerr.Code(err)
		if code == "" || !r.refused(err, sent) || code == pgerrcode.LockNotAvailable || pgerrcode.IsSyntaxErrororAccessRuleViolation(code) {
			return false
		}
		cause, err = err, nil
		return true
	})
	for _, row := range left {
		r.faults[row.ID] = cause
	}
	return err
}

// lease chooses the cheapest statement that will do.
func (r *request[T]) lease(ctx context.Context, rows []backlog.Row) error {
	var query string
	wait := sharedLockTimeout
	switch {
	case r.contended && slices.ContainsFunc(rows, func(row backlog.Row) bool { return row.Key < 0 }):
		query = r.sql.claimKeys
	case !r.contended && r.Atomic:
		return r.run(ctx, r.sql.read, rows)
	case r.Table.Shared:
		query = r.sql.claim
	case !r.contended:
		query, wait = r.sql.claimAlone, aloneLockTimeout
	default:
		return r.run(ctx, r.sql.claimUnlocked, rows)
	}
	if err := r.run(sidepool.WithLockTimeout(ctx, wait), query, rows); pgerr.Code(err) != pgerrcode.LockNotAvailable {
		return err
	}
	return r.run(ctx, r.sql.claimUnlocked, rows)
}

func (r *request[T]) run(ctx context.Context, query string, rows []backlog.Row) error {
	b, ids := sidepool.NewBatch(), idsOf(rows)
	slices.Sort(ids)
	if r.saturated {
		b.Queue(announceSQL, r.sql.identity)
	}
	parts := [][]int64{ids}
	if query == r.sql.claimKeys { // It must see all the rows of a key at once.
		b.Queue(turnSQL, r.sql.identity)
	} else {
		parts = atRanges(ids, func(id int64) int64 { return id })
	}
	got := make([]*Job[T], 0, len(rows))
	for _, part := range parts {
		queueByID(b, query, part, r.Lease.Microseconds()).Query(func(result pgx.Rows) error {
			got = r.read(result, got)
			return result.Err()
		})
	}
	var s status
	r.queueStatus(b, &s)
	apply := func(*Job[T]) {}
	if r.WithClaim != nil {
		apply = r.WithClaim(b)
	}
	if err := r.DB.Send(ctx, b); err != nil {
		return err
	}
	r.status = s
	for _, j := range got {
		j.leased, j.server, j.until = query != r.sql.read, s.server, s.now+r.Lease.Microseconds()
		apply(j)
		j.bytes = r.Load(j)
		j.together = r.Together != nil && r.Together(j)
		r.jobs[j.ID] = j
	}
	return nil
}

// read appends a job for each row. It does the work of result.Scan, which would
// give up all the rows, already leased, for one that it cannot read.
func (r *request[T]) read(result pgx.Rows, jobs []*Job[T]) []*Job[T] {
	var dest []any
	var plans []pgtype.ScanPlan
	for result.Next() {
		j := &Job[T]{}
		dest = r.Fields(&j.Value, append(dest[:0], &j.ID, &j.Claims, &j.created))
		if plans == nil {
			for i, column := range result.FieldDescriptions() {
				plans = append(plans, result.Conn().TypeMap().PlanScan(column.DataTypeOID, column.Format, dest[i]))
			}
		}
		if err := scanColumns(plans, result.RawValues(), dest); err != nil {
			r.faults[j.ID] = err
		} else {
			jobs = append(jobs, j)
		}
	}
	return jobs
}

func scanColumns(plans []pgtype.ScanPlan, values [][]byte, dest []any) error {
	for i, plan := range plans {
		if err := plan.Scan(values[i], dest[i]); err != nil {
			return fmt.Errorf("read it: %w", err)
		}
	}
	return nil
}
