package feed

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// A feed whose workers finish each large claim before the next arrives is in a
// rush: it goes as fast as the database does, and a second reader would only be
// in its way. So it holds a lock while it claims, and a reader that gets nothing
// done and finds that lock taken steps aside. Nothing but speed depends on it.
const (
	rushLock     = `hashtext('pgmill.rush'), hashtext($1::text)`
	announceSQL  = `select pg_try_advisory_xact_lock_shared(` + rushLock + `)`
	isRushingSQL = `select not pg_try_advisory_xact_lock(` + rushLock + `)`

	// A rush is over after this many claims, or looks at the lock, without a sign of it.
	rushMemory = 4
	yieldStep  = 25 * time.Millisecond
	// maxYield is for a reader that froze while it held the lock.
	maxYield = 2 * time.Second
)

// queueIsRushing asks whether another feed of the same rows is in a rush. It goes
// last in its batch, since it holds the lock itself until the commit.
func (f *Feed[T]) queueIsRushing(b *pgx.Batch, rushing *bool) {
	b.Queue(isRushingSQL, f.sql.identity).QueryRow(sidepool.Into(rushing))
}

// yield waits for another feed's rush to end.
func (f *Feed[T]) yield(ctx context.Context) error {
	for calm, began := 0, time.Now(); calm < rushMemory && time.Since(began) < maxYield; calm++ {
		if closedWithin(f.stopping, yieldStep) {
			break
		}
		var rushing bool
		b := sidepool.NewBatch()
		f.queueIsRushing(b, &rushing)
		if err := f.DB.Send(ctx, b); err != nil {
			return err
		}
		if rushing {
			calm = -1
		}
	}
	return nil
}
