package intentstore

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
)

// TakeOver reports whether the caller is the one to run a hand-over. It is true
// at most once for each, and moves HandedOverAt on by at least a millisecond. A
// hand-over for which it is false is a repeat or is late, and is to be dropped.
func (s *Store) TakeOver(ctx context.Context, h HandOver) (bool, error) {
	taken, err := s.write(ctx, sidepool.NewBatch(), takeOverSQL, h.ID, timestamp(h.Stamp), nil)
	return taken > 0, err
}

// Renew keeps hand-overs from becoming due, in one round trip. It returns those
// that it renewed, in no fixed order. The others are over.
func (s *Store) Renew(ctx context.Context, handOvers ...HandOver) ([]HandOver, error) {
	ids, stamps := columns(handOvers)
	var renewed []HandOver
	b := sidepool.NewBatch()
	b.Queue(s.sql(renewSQL), ids, stamps).Query(collect(&renewed, scanHandOver))
	b.Queue(s.sql(forgetRenewalsSQL))
	if err := s.send(ctx, b); err != nil {
		return nil, fmt.Errorf("intentstore: renew: %w", err)
	}
	return renewed, nil
}

// TryRenew is [Store.Renew] for one hand-over.
func (s *Store) TryRenew(ctx context.Context, h HandOver) (bool, error) {
	renewed, err := s.Renew(ctx, h)
	return len(renewed) > 0, err
}

// RecordFailure ends a hand-over whose attempt failed, or returns [ErrStale].
// The text of cause is cut to about 4 KiB and made fit for Postgres.
func (s *Store) RecordFailure(ctx context.Context, h HandOver, cause error) error {
	return s.end(ctx, h, outcome{cause: cause})
}

// RecordConflict is like [Store.RecordFailure], but counts a conflict and gives
// the attempt back.
func (s *Store) RecordConflict(ctx context.Context, h HandOver, cause error) error {
	return s.end(ctx, h, outcome{cause: cause, conflict: true, giveBack: true})
}

// ReturnAttempt ends a hand-over that was stopped without failing, and gives its
// attempt back, never below zero. It returns [ErrStale] if the hand-over is over.
func (s *Store) ReturnAttempt(ctx context.Context, h HandOver) error {
	return s.end(ctx, h, outcome{giveBack: true})
}

// Keep sets an intent aside for an operator. h is its latest hand-over, which
// may have ended; for any other, and for a kept intent, Keep returns [ErrStale].
func (s *Store) Keep(ctx context.Context, h HandOver) error {
	return s.end(ctx, h, outcome{keep: true})
}

// Complete deletes an intent, in the context's transaction if there is one. On
// [ErrStale] the caller must roll that transaction back.
func (s *Store) Complete(ctx context.Context, h HandOver) error {
	tx := txctx.From(ctx)
	if tx == nil {
		return fenced(s.write(ctx, sidepool.NewBatch(), completeSQL, h.ID, timestamp(h.Stamp)))
	}
	if err := tx.Require(ctx, s.pool); err != nil {
		return err
	}
	deleted, err := tx.Exec(ctx, s.sql(completeSQL), h.ID, timestamp(h.Stamp))
	return fenced(int(deleted), err)
}

// outcome is how a hand-over ends short of completion.
type outcome struct {
	cause              error // Nil leaves the last failure as it is.
	giveBack, conflict bool
	pass               bool // It came to nothing: no handler wanted it, or it was stopped or cut off.
	keep               bool
	bound              int           // If not zero, keep the intent at this many attempts.
	delay              time.Duration // Until the next hand-over, unless pass or keep is set.
	taker              *int64        // If not nil, a hand-over that anyone else has taken over is left alone.
}

func (o outcome) text() *string {
	if o.cause == nil {
		return nil
	}
	return new(failure.Text(o.cause))
}

func (s *Store) end(ctx context.Context, h HandOver, o outcome) error {
	_, err := s.conclude(ctx, h, o)
	return err
}

// conclude is end, and reports whether the intent is now kept.
func (s *Store) conclude(ctx context.Context, h HandOver, o outcome) (kept bool, err error) {
	var rows []bool
	b := sidepool.NewBatch()
	b.Queue(s.sql(endSQL), h.ID, timestamp(h.Stamp), o.text(), o.giveBack, o.conflict, o.pass, o.keep, o.bound, o.delay.Seconds(), o.taker).
		Query(collect(&rows, pgx.RowTo[bool]))
	if err := s.send(ctx, b); err != nil {
		return false, fmt.Errorf("intentstore: update intents: %w", err)
	}
	return slices.Contains(rows, true), fenced(len(rows), nil)
}

// excuse says that the holder of a hand-over that is over neither died nor failed.
func (s *Store) excuse(ctx context.Context, h HandOver) error {
	return fenced(s.write(ctx, sidepool.NewBatch(), excuseSQL, h.ID, timestamp(h.Stamp)))
}

// postpone has hand-overs that nobody has taken over made again, on the same
// attempt. Of o it reads cause, pass and delay.
func (s *Store) postpone(ctx context.Context, o outcome, handOvers ...HandOver) error {
	b := sidepool.NewBatch()
	for _, h := range handOvers {
		b.Queue(s.sql(postponeSQL), h.ID, timestamp(h.Stamp), o.text(), o.pass, o.delay.Seconds())
	}
	return s.send(ctx, b)
}

func fenced(changed int, err error) error {
	if err == nil && changed == 0 {
		return ErrStale
	}
	return err
}
