package feed

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// A feed is saturated when its workers finish each large claim before the next
// arrives. It then goes as fast as the database does, and a second reader would
// only be in its way. So it holds a lock while it claims, and a reader that gets
// nothing done and finds that lock taken steps aside. Nothing but speed depends on it.
const (
	saturatedLock  = `hashtext('pgmill.rush'), hashtext($1::text)`
	announceSQL    = `select pg_try_advisory_xact_lock_shared(` + saturatedLock + `)`
	isSaturatedSQL = `select not pg_try_advisory_xact_lock(` + saturatedLock + `)`

	// Saturation is over after this many claims, or looks at the lock, without a sign of it.
	saturationMemory = 4
	yieldStep        = 25 * time.Millisecond
	// maxYield is for a reader that froze while it held the lock.
	maxYield = 2 * time.Second
)

// queueIsSaturated asks whether another feed of the same rows is saturated. It goes
// last in its batch, since it holds the lock itself until the commit.
func (f *Feed[T]) queueIsSaturated(b *pgx.Batch, saturated *bool) {
	b.Queue(isSaturatedSQL, f.sql.identity).QueryRow(sidepool.Into(saturated))
}

// yield waits until the other feed is no longer saturated.
func (f *Feed[T]) yield(ctx context.Context) error {
	for calm, began := 0, time.Now(); calm < saturationMemory && time.Since(began) < maxYield; calm++ {
		if closedWithin(f.stopping, yieldStep) {
			break
		}
		var saturated bool
		b := sidepool.NewBatch()
		f.queueIsSaturated(b, &saturated)
		if err := f.DB.Send(ctx, b); err != nil {
			return err
		}
		if saturated {
			calm = -1
		}
	}
	return nil
}
