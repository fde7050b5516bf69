package pgmilltest

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/standin"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// exactStops bounds what a frequent schedule can add to an Advance.
	exactStops = 100

	firstLook, slowestLook = time.Millisecond, 25 * time.Millisecond
)

// RunUntilIdle returns once the service has done all that is due, and all that
// follows from it. It does not wait for a timer, a delay or a retry.
//
// The error joins a [Failure] for each message that waits for a retry or a
// handler, and for each that has been given up on since the last call.
func (h *Harness) RunUntilIdle() error {
	h.t.Helper()
	h.awaitIdle()
	return h.failures()
}

// Advance makes d pass at once for timers, delayed events, retries, rates and
// schedules, and returns as [Harness.RunUntilIdle] does. time.Now and SQL's now()
// keep to the real clock.
//
// On the way it stops wherever something is due, and runs until idle. After a
// hundred stops it takes steps of at least a hundredth of d, and a schedule runs
// once in each.
func (h *Harness) Advance(d time.Duration) error {
	h.t.Helper()
	if d < 0 {
		h.t.Fatalf("pgmilltest: Advance(%v): time cannot go back", d)
	}
	h.awaitIdle()
	for left, stops := d, 0; left > 0; stops++ {
		step := h.untilNext(left)
		if stops >= exactStops {
			step = min(max(step, d/exactStops), left)
		}
		_, err := h.pool.Exec(h.t.Context(), h.schema.SQL(advanceSQL), step.Microseconds())
		check(h.t, err)
		check(h.t, intents.Advance(h.t.Context(), h.pool, h.schema, step))
		wake.Rescan(h.pool)
		h.awaitIdle()
		left -= step
	}
	return h.failures()
}

// untilNext returns the time until something is due, or limit if that is sooner.
func (h *Harness) untilNext(limit time.Duration) time.Duration {
	h.t.Helper()
	var micros *int64
	check(h.t, h.pool.QueryRow(h.t.Context(), h.schema.SQL(nextSQL)).Scan(&micros))
	if micros != nil {
		limit = min(limit, time.Duration(*micros)*time.Microsecond)
	}
	next, some, err := intents.Next(h.t.Context(), h.pool, h.schema)
	check(h.t, err)
	if some {
		limit = min(limit, next)
	}
	return limit
}

func (h *Harness) awaitIdle() {
	h.t.Helper()
	h.run()
	ctx, cancel := context.WithTimeout(h.t.Context(), h.Patience)
	defer cancel()
	// An OnEveryReplica handler may itself send something.
	for before := -1; ; {
		h.await(ctx, h.idle)
		told := h.flush(ctx)
		if told == before || told == 0 {
			return
		}
		before = told
	}
}

func (h *Harness) await(ctx context.Context, done func(context.Context) (bool, error)) {
	h.t.Helper()
	for pause := firstLook; ; pause = min(2*pause, slowestLook) {
		select {
		case <-h.stopped:
			check(h.t, h.runErr)
			h.t.Fatal("pgmilltest: the service has stopped")
		default:
		}
		ok, err := done(ctx)
		if ctx.Err() == nil {
			check(h.t, err)
		}
		if ok {
			return
		}
		if !retry.Sleep(ctx, pause) {
			h.t.Fatalf("pgmilltest: the service was still busy after %v, with: %s", h.Patience, h.inHand())
		}
	}
}

// idle looks at every table in one snapshot, or work that moves between them could be overlooked.
func (h *Harness) idle(ctx context.Context) (bool, error) {
	select {
	case <-h.Running():
	default:
		return false, nil
	}
	busy := true
	err := pgx.BeginTxFunc(ctx, h.pool, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		err := tx.QueryRow(ctx, h.schema.SQL(busySQL), h.keyHeader).Scan(&busy)
		if err == nil && !busy {
			busy, err = intents.Busy(ctx, tx, h.schema)
		}
		return err
	})
	return err == nil && !busy, err
}

// flush waits for the OnEveryReplica handlers, and returns how many events they have had.
func (h *Harness) flush(ctx context.Context) (told int) {
	h.t.Helper()
	if !h.test.Registered().EveryReplica {
		return 0
	}
	mark := message.NewMessageWithContext(h.t.Context(), wire.NewID(), nil)
	check(h.t, h.Broadcasts().Publish(standin.MarkTopic, mark))
	h.await(ctx, func(context.Context) (bool, error) {
		h.mu.Lock()
		defer h.mu.Unlock()
		told = h.told
		return h.mark == mark.UUID, nil
	})
	return told
}

// inHand names the messages that keep the service busy.
func (h *Harness) inHand() (names string) {
	if err := h.pool.QueryRow(h.t.Context(), h.schema.SQL(inHandSQL)).Scan(&names); err != nil {
		return err.Error()
	}
	return names
}
