// Package prune deletes old rows in batches small enough not to be noticed.
package prune

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

const batchSize = 5000

// Rows deletes a table's rows that are older than age by the database's clock,
// and returns how many there were. column is an indexed time, and filter a
// further condition or "true". Instances that prune at once skip each other's rows.
func Rows(ctx context.Context, db *sidepool.Pool, table, column, filter string, age time.Duration) (int64, error) {
	old := column + ` < now() - $1::bigint * interval '1 microsecond' and ` + filter
	// The condition stands twice, because a ctid is not unique among partitions.
	query := `with pruned as (
		delete from ` + table + ` where ctid = any(array(
			select ctid from ` + table + ` where ` + old + `
			order by ` + column + ` limit $2::int for update skip locked))
		and (` + old + `) is true
		returning 1)
		select count(*) from pruned`
	var total int64
	for {
		var deleted int64
		b := sidepool.NewBatch()
		b.Queue(query, age.Microseconds(), batchSize).QueryRow(sidepool.Into(&deleted))
		if err := db.Send(sidepool.WithPolicies(ctx), b); err != nil {
			return total, err
		}
		if total += deleted; deleted < batchSize {
			return total, nil
		}
	}
}

// Loop calls prune until ctx ends, often enough for the given retention.
func Loop(ctx context.Context, retention time.Duration, logger watermill.LoggerAdapter, prune func(context.Context) (int64, error)) {
	interval := min(max(retention/10, 100*time.Millisecond), time.Minute)
	outage := retry.Outage{Logger: logger, What: "prune"}
	for {
		pause := interval
		if _, err := prune(ctx); err == nil {
			outage.Over()
		} else if ctx.Err() == nil {
			pause = max(pause, outage.Failed(err))
		}
		if !retry.Sleep(ctx, pause) {
			return
		}
	}
}
