package pgmq

import (
	"context"
	"time"

	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Prune deletes archived rows older than age, but no dead letters.
func (q Queue) Prune(ctx context.Context, db *sidepool.Pool, age time.Duration) (int64, error) {
	return prune.Rows(ctx, db, q.archive(), "archived_at", `not (`+queue.IsDead+`)`, age)
}
