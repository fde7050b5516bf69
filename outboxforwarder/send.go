package outboxforwarder

import (
	"context"
	"errors"
	"math"
	"strconv"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
)

var errOutrun = errors.New("another forwarder has taken some of these rows")

// send gives jobs to the destination, and returns their outcome if it took them.
func (l *lane) send(ctx context.Context, jobs []*job) (feed.Outcome, error) {
	if l.joins {
		return feed.Recorded, l.handOver(ctx, jobs)
	}
	return feed.Done, l.publishWithin(ctx, jobs[0].Value.topic, messages(jobs))
}

func messages(jobs []*job) []*message.Message {
	msgs := make([]*message.Message, len(jobs))
	for i, j := range jobs {
		if msgs[i], j.Value.msg = j.Value.msg, nil; msgs[i] == nil {
			_, msgs[i] = j.Value.outgoing(j.ID)
		}
	}
	return msgs
}

// handOver sends messages and acks their rows in one transaction. The ack is
// fenced, so a stale forwarder rolls back. It comes last, so that a queue that
// is stuck keeps no row locked against other destinations.
func (l *lane) handOver(ctx context.Context, jobs []*job) error {
	ctx, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	var refused error
	err := txctx.Run(ctx, l.forwarder.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(ctx context.Context, tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, idleLimitSQL, strconv.FormatInt(min(l.timeout.Milliseconds()+1, math.MaxInt32), 10)); err != nil {
			return err
		}
		for _, call := range byTopic(jobs) {
			if err := l.publish(ctx, call[0].Value.topic, messages(call)); err != nil {
				// The publisher writes to pgmill's own database, so the code says what is wrong.
				if !tx.Conn().IsClosed() && !pgerr.IsOutage(err) && pgerr.Code(err) != pgerrcode.LockNotAvailable {
					refused = err
				}
				return err
			}
		}
		b := &pgx.Batch{}
		b.Queue(sidepool.Settings + `, ` + sidepool.ObeyPolicies + `, ` + briefLocks)
		l.queueLock(b, jobs)
		acked := l.queueAcks(b, jobs)
		// Rows that are handed back are then leased, which passes over a locked one.
		err := tx.SendBatch(ctx, b).Close()
		if err == nil && *acked < int64(len(jobs)) || pgerr.Code(err) == pgerrcode.LockNotAvailable {
			return errOutrun
		}
		return err
	})
	if refused != nil {
		return refused
	}
	return failure.Outage(sidepool.Heal(l.forwarder.pool, err))
}
