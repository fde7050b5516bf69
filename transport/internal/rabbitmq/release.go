package rabbitmq

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/intake"
)

const (
	// AMQP cannot say whether an exchange has a queue, so the oldest message of each
	// line is offered this often.
	releaseEvery              = time.Second
	releaseRows, releaseBytes = 500, 8 << 20
	// releaseLock names the job of sending unrouted messages on.
	releaseLock = "unrouted"
	// frozenAfter is when the holder of a lock that has said nothing loses it.
	frozenAfter = 30 * time.Second
)

// released is the outcome of offering all lines to the broker.
type released struct {
	// held are the exchanges for which the service's messages still wait.
	held map[string]bool
	err  error
}

// keepReleasing offers the lines from time to time, and whenever it is asked to.
func (b *Broker) keepReleasing(ctx context.Context) {
	outage := retry.Outage{Logger: b.logger, What: "send unrouted messages on"}
	ticker := time.NewTicker(releaseEvery)
	defer ticker.Stop()
	for {
		var askers []chan<- released
		select {
		case <-ctx.Done():
			close(b.stopped)
			return
		case <-ticker.C:
		case first := <-b.requests:
			askers = intake.Gather(first, b.requests, math.MaxInt)
		}
		r := released{held: map[string]bool{}, err: b.carryOver(ctx)}
		if r.err == nil {
			r.err = b.release(ctx, r.held)
		}
		for _, asker := range askers {
			asker <- r
		}
		if r.err == nil {
			outage.Over()
		} else if ctx.Err() == nil {
			outage.Failed(r.err)
		}
	}
}

// awaitRelease returns the outcome of a release that began after the call.
func (b *Broker) awaitRelease(ctx context.Context) released {
	answer := make(chan released, 1)
	for requests := b.requests; ; {
		select {
		case requests <- answer:
			requests = nil
		case r := <-answer:
			return released{r.held, failure.Outage(r.err)}
		case <-b.stopped:
			return released{err: failure.Outage(failure.ErrClosed)}
		case <-ctx.Done():
			return released{err: unanswered(ctx)}
		}
	}
}

type line struct {
	Service, Exchange string
	First             int64
}

// release sends the rows of all lines that have a queue, oldest first, so that
// order holds across topics. A line is tried when its first row's turn has come.
func (b *Broker) release(ctx context.Context, held map[string]bool) error {
	var waiting, flowing []line
	batch := sidepool.NewBatch()
	batch.Queue(b.in.Schema.SQL(linesSQL), b.service, b.config.address(), *b.subscribed.Load()).Query(func(rows pgx.Rows) (err error) {
		waiting, err = pgx.CollectRows(rows, pgx.RowToStructByPos[line])
		return err
	})
	if err := b.in.DB.Send(ctx, batch); err != nil {
		return err
	}
	b.lookedEmpty.Store(len(waiting) == 0)
	for i, next := range waiting {
		below := int64(math.MaxInt64)
		if i+1 < len(waiting) {
			below = waiting[i+1].First
		}
		flowing = append(flowing, next)
		for limit, more := 1, true; more && len(flowing) > 0; limit = releaseRows {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			err := b.locked(ctx, releaseLock, func(ctx context.Context, tx pgx.Tx) (err error) {
				more, err = b.releaseSome(ctx, tx, flowing, below, limit, held)
				return err
			})
			switch {
			case pgerr.Code(err) == pgerrcode.LockNotAvailable: // The newest line is the likeliest cause.
				held[flowing[len(flowing)-1].Exchange], more = true, true
			case err != nil:
				return err
			}
			flowing = slices.DeleteFunc(flowing, func(l line) bool { return held[l.Exchange] })
		}
	}
	return nil
}

// releaseSome offers the next rows, deletes those that were taken, and holds the
// exchanges of the others. It reports whether there were any.
func (b *Broker) releaseSome(ctx context.Context, tx pgx.Tx, from []line, below int64, limit int, held map[string]bool) (bool, error) {
	var services, exchanges []string
	for _, l := range from {
		services, exchanges = append(services, l.Service), append(exchanges, l.Exchange)
	}
	var ids, sent []int64
	rows, _ := tx.Query(ctx, b.in.Schema.SQL(nextSQL), services, exchanges, below, limit, releaseBytes)
	parcels, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (parcel, error) {
		var id int64
		var headers string
		var payload []byte
		p := parcel{result: errUnsent}
		err := row.Scan(&id, &p.exchange, &p.topic, &headers, &payload)
		md, _ := wire.DecodeHeaders(headers)
		ids, p.Publishing = append(ids, id), encode(md[wire.MessageID], md, payload)
		if invalid := errors.Join(checkTopic(p.topic), checkHeaders(p.MessageId, &p.Publishing)); invalid != nil {
			p.result = invalid
		}
		return p, err
	})
	if err != nil || len(parcels) == 0 {
		return false, err
	}
	returned := map[string]bool{}
	err = b.client.do(ctx, func(ch *channel) error { return b.offer(ch, parcels, returned) })
	if errors.Is(err, errNoAnswer) {
		return false, err
	}
	batch, blamed := &pgx.Batch{}, false
	for i, p := range parcels {
		switch {
		case p.result == nil:
			sent = append(sent, ids[i])
		case failure.IsPermanent(p.result):
			b.logger.Error("The broker will never take an unrouted message", p.result, watermill.LogFields{"topic": p.topic})
			batch.Queue(b.in.Schema.SQL(refusedSQL), ids[i], failure.Text(p.result))
			blamed = true
		case !errors.Is(p.result, errUnsent):
			held[p.exchange] = true
		}
	}
	if failure.IsOutage(err) && len(sent) == 0 {
		return false, err
	}
	if isRefusal(err) && !blamed {
		for _, p := range parcels {
			held[p.exchange] = held[p.exchange] || errors.Is(p.result, errUnsent)
		}
	}
	if len(sent) > 0 {
		batch.Queue(b.in.Schema.SQL(sentSQL), sent)
	} else {
		batch.Queue(lazyCommitSQL)
	}
	return true, tx.SendBatch(ctx, batch).Close()
}

// locked runs work in a transaction that holds the lock of a job.
func (b *Broker) locked(ctx context.Context, job string, work func(context.Context, pgx.Tx) error) error {
	// A shutdown lets it finish, or what the broker has taken would be sent twice.
	ctx, finish := intake.Lingering(ctx)
	defer finish()
	ctx, cancel := context.WithTimeout(ctx, b.config.PublishTimeout+sidepool.Timeout)
	defer cancel()
	err := pgx.BeginTxFunc(ctx, b.in.DB, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		batch := &pgx.Batch{}
		batch.Queue(sidepool.Settings)
		batch.Queue(b.in.Schema.SQL(lockSQL), job, frozenAfter.Milliseconds())
		if err := tx.SendBatch(ctx, batch).Close(); err != nil {
			return err
		}
		return work(ctx, tx)
	})
	return sidepool.Heal(b.pool, err)
}
