package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/service"
)

const (
	writersPerReplica = 2
	// One in so many transactions is rolled back, and one in so many has a message that fails once.
	rollBackEvery, failEvery = 20, 10
	// timerSpan bounds both a timer's delay and the wait before it is changed, so that the two race.
	timerSpan = 400 * time.Millisecond
)

var errRollBack = errors.New("rolled back on purpose")

// repeat calls step until ctx ends, and rests for as long as it says. Nothing is
// written again after an error: the table says whether it committed.
func repeat(ctx context.Context, step func(context.Context) (rest time.Duration, err error)) error {
	outage := retry.Outage{Logger: watermill.NewSlogLogger(nil), What: "produce"}
	for ctx.Err() == nil {
		began := time.Now()
		if rest, err := step(ctx); err == nil || errors.Is(err, errRollBack) || errors.Is(err, intentstore.ErrStarted) {
			outage.Over()
			retry.Sleep(ctx, rest-time.Since(began))
		} else {
			outage.Wait(ctx, err)
		}
	}
	return nil
}

// written is a row of produced, with the place of its key.
type written struct {
	payload
	Service serviceName
	Stream  stream
	Due     *time.Time
}

const writtenColumns = `key, p.version, at, coalesce(p.trouble, ''), service, stream, due`

// inTx is a business transaction. It runs a query that returns writtenColumns, and passes the rows to send.
func (a *app) inTx(ctx context.Context, send func(context.Context, []written) error, query string, args ...any) (all []written, err error) {
	err = pgmill.InTx(ctx, a.pool, func(ctx context.Context, tx pgx.Tx) error {
		// The application bounds the locks of its own transactions. pgmill's get no such help.
		_, err := tx.Exec(ctx, `select set_config('idle_in_transaction_session_timeout', $1, true)`, strconv.FormatInt(2*a.Lease.Milliseconds(), 10))
		if err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, query, args...)
		if all, err = pgx.CollectRows(rows, pgx.RowToStructByPos[written]); err != nil || len(all) == 0 {
			return err
		}
		if err := send(ctx, all); err != nil || rand.IntN(rollBackEvery) > 0 {
			return err
		}
		return errRollBack
	})
	return all, err
}

// This advances the keys that have waited longest. As with an aggregate, the lock
// on a key's row makes its versions commit in order.
const advanceSQL = `
	with first as (
		select (k).service, (k).stream, (k).width from (
			select k from keys k where stream <> 'timers' and (select open from gate) order by written offset 0 for update skip locked
		) as waiting where has_room(k) limit 1
	), taken as (
		select key, version as was from keys k join first using (service, stream) where has_room(k)
		order by written limit (select width from first) for update of k skip locked
	), advanced as (
		update keys set version = version + 1 + floor(random() * burst), written = now() from taken where keys.key = taken.key
		returning keys.*, was
	), p as (
		insert into produced (key, version, at, trouble)
		select key, v, now(), case when v = trouble_at then trouble end from advanced, generate_series(was + 1, version) as v
		returning *
	)
	select ` + writtenColumns + ` from p join advanced using (key) order by p.version, key`

// write publishes events or sends commands, at its share of the run's rate.
func (a *app) write(ctx context.Context) (rest time.Duration, err error) {
	all, err := a.inTx(ctx, func(ctx context.Context, all []written) error {
		if w := &all[rand.IntN(len(all))]; w.Trouble == "" && rand.IntN(failEvery) == 0 {
			w.Trouble = failsOnce
		}
		for _, w := range all {
			if err := w.send(ctx, a.services[w.Service]); err != nil {
				return err
			}
		}
		return nil
	}, advanceSQL)
	if len(all) == 0 {
		return 2 * pollEvery, err
	}
	return time.Second * time.Duration(len(all)*replicas*writersPerReplica) / time.Duration(a.Rate), err
}

func plantedID(key, version int) string { return fmt.Sprintf("planted(%d,%d)", key, version) }

func (w written) send(ctx context.Context, svc *service.Service) error {
	options := []service.SendOption{service.Key(strconv.Itoa(w.Key))}
	if w.Trouble.planted() {
		options = append(options, service.ID(plantedID(w.Key, w.Version)))
	}
	switch {
	case w.Stream == commands:
		return svc.Send(ctx, command(w.payload), options...)
	case w.Stream == mixed && w.Version%2 == 1:
		return svc.Publish(ctx, note(w.payload), options...)
	}
	return svc.Publish(ctx, entry(w.payload), options...)
}

const (
	// This adds $2 timers to the service $1, or else to the one that has waited longest, due within $3 microseconds.
	addTimersSQL = `
		with advanced as (
			update keys set version = version + $2, written = now() where (select open from gate) and key = (
				select key from keys where stream = 'timers' and $1 in (service, '') order by written limit 1)
			returning *
		), p as (
			insert into produced (key, version, at, due)
			select key, v, now(), now() + random() * $3 * interval '1 microsecond' from advanced, generate_series(version - $2 + 1, version) as v
			returning *
		)
		select ` + writtenColumns + ` from p join advanced using (key)`

	// This follows the move or the cancel. A timer that has not run by then never may.
	withdrawSQL = `update produced p set withdrawn = true where due is not null and key = $1 and version = any($2::int[]) and at = $3
		and not exists (select from effects e where (e.key, e.handler, e.version, e.at) = (p.key, 'main', p.version, p.at))`
)

// setTimers sets three timers. A moment later it moves the first and cancels the second.
func (a *app) setTimers(ctx context.Context) (rest time.Duration, err error) {
	id := func(w written) string { return fmt.Sprint(w.Key, ":", w.Version, ":", w.At.UnixMicro()) }
	set := func(ctx context.Context, w written, id string) error {
		return a.services[w.Service].Send(ctx, command(w.payload), service.At(*w.Due), service.ID(id))
	}
	old, err := a.inTx(ctx, func(ctx context.Context, all []written) (err error) {
		for _, w := range all {
			err = errors.Join(err, set(ctx, w, id(w)))
		}
		return err
	}, addTimersSQL, "", 3, timerSpan.Microseconds())
	if err != nil || len(old) == 0 || !retry.Sleep(ctx, rand.N(timerSpan)) {
		return timerSpan, err
	}
	moved, cancelled := old[0], old[1]
	_, err = a.inTx(ctx, func(ctx context.Context, all []written) error {
		if err := errors.Join(set(ctx, all[0], id(moved)), a.services[moved.Service].Cancel(ctx, id(cancelled))); err != nil {
			return err
		}
		_, err := pgmill.Tx(ctx).Exec(ctx, withdrawSQL, moved.Key, []int{moved.Version, cancelled.Version}, moved.At)
		return err
	}, addTimersSQL, string(moved.Service), 1, timerSpan.Microseconds())
	return timerSpan + time.Minute/time.Duration(a.Rate), err
}
