package feed

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/sidepool"
)

func (f *Feed[T]) renew(ctx context.Context, jobs []*Job[T]) (renewed, lost []*Job[T], err error) {
	f.renewing.Lock()
	defer f.renewing.Unlock()
	b := sidepool.NewBatch()
	for _, g := range Groups(slices.DeleteFunc(jobs, func(j *Job[T]) bool { return j.ending })) {
		g.Queue(b, f.sql.renew, f.Lease.Microseconds()).QueryRow(func(row pgx.Row) error {
			var extended, ours []int64
			var now int64
			err := row.Scan(&extended, &ours, &now)
			slices.Sort(extended)
			slices.Sort(ours)
			for _, j := range g {
				if _, ok := slices.BinarySearch(extended, j.ID); ok {
					renewed, j.until = append(renewed, j), now+f.Lease.Microseconds()
				} else if _, ok := slices.BinarySearch(ours, j.ID); !ok {
					lost = append(lost, j)
				}
			}
			return err
		})
	}
	err = f.DB.Send(ctx, b)
	return renewed, lost, err
}

func (f *Feed[T]) lost(j *Job[T]) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.owns(j) {
		f.interrupt(j, lease.ErrLost)
	}
}

// endOldLeases frees the rows of the jobs that an earlier server leased. Their
// outcomes have matched nothing, and they would otherwise wait out their leases.
//
// A standby may lack the claim, and so give the same fence to another reader.
// That reader's lease ends later than the job's did, and is left alone.
func (f *Feed[T]) endOldLeases(ctx context.Context, jobs []*Job[T]) error {
	server := f.DB.Started()
	isOld := func(j *Job[T]) bool { return j.leased && j.server != server }
	if !slices.ContainsFunc(jobs, isOld) {
		return nil
	}
	var old []*Job[T]
	var until int64
	f.renewing.Lock()
	for _, j := range jobs {
		if isOld(j) {
			old, until = append(old, &Job[T]{ID: j.ID, Claims: j.Claims, created: j.created, server: server}), max(until, j.until)
		}
	}
	f.renewing.Unlock()
	b := sidepool.NewBatch()
	for _, g := range Groups(old) {
		g.Queue(b, f.sql.endLease, 0, until)
	}
	return f.DB.Send(ctx, b)
}
