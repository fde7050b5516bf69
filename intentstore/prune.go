package intentstore

import (
	"context"
	"errors"
	"time"

	"github.com/pgmill/pgmill/internal/prune"
)

// forgetAfter is how long a schedule or a policy outlives its last runner.
const forgetAfter = 30 * 24 * time.Hour

// prune deletes the bookkeeping that nobody will read again.
func (r *Runner) prune(ctx context.Context) (total int64, err error) {
	s := r.store
	for _, old := range []struct {
		table, column, filter string
		age                   time.Duration
	}{
		{"intent_results", "finished_at", "true", r.config.ResultRetention},
		{"intent_slots", "started_at", `ended and started_at < now() - coalesce(
			(select max(h.per) from {{schema}}.intent_handlers h where h.topic = intent_slots.topic), '0')`, 0},
		{"intent_handlers", "seen_at", `exists (select from {{schema}}.intent_handlers h
			where h.topic = intent_handlers.topic and h.seen_at > intent_handlers.seen_at + interval '1 minute')`, 0},
		{"intent_handlers", "seen_at", "true", forgetAfter},
		{"intent_schedules", "next_at", "seen_at < next_at", forgetAfter},
	} {
		n, failed := prune.Rows(ctx, s.side, s.sql("{{schema}}."+old.table), old.column, s.sql(old.filter), old.age)
		total, err = total+n, errors.Join(err, failed)
	}
	return total, err
}
