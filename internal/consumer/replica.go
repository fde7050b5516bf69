package consumer

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// Replica keeps one instance of a service on record, with its handlers.
type Replica struct {
	*Service
	DB *sidepool.Pool
	// These are for the operator, and all but the first may be empty.
	Transport, PGMQQueue, KeyHeader string
	// Unsubscribe drops topics whose handlers are all gone.
	Unsubscribe func(ctx context.Context, topics []string) error
	// Resubscribe is called when this replica finds that it was taken for gone.
	Resubscribe func()

	id      string
	server  int64    // When the server that took the last renewal started.
	dropped []string // The topics last given to Unsubscribe.
}

// In each of these, $1 is the service.
const (
	// Changes to a service's handlers take turns, and wait for whatever is done on
	// the belief that a topic has none.
	handlersLock = `hashtext('pgmill.handlers'), hashtext('{{schema}}.' || $1::text)`
	changeSQL    = `select pg_advisory_xact_lock(` + handlersLock + `)`
	relySQL      = `select pg_advisory_xact_lock_shared(` + handlersLock + `)`

	renewServiceSQL = `insert into {{schema}}.services (name, transport, pgmq_queue, key_header)
		values ($1::text, $2::text, nullif($3::text, ''), $4::text)
		on conflict (name) do update
		set transport = excluded.transport, pgmq_queue = excluded.pgmq_queue, key_header = excluded.key_header, seen_at = now()`
	renewReplicaSQL = `insert into {{schema}}.replicas (service, id, host) values ($1::text, $2::text, $3::text)
		on conflict (id) do update set seen_at = now()`
	leaveSQL = `delete from {{schema}}.replicas where service = $1::text and id = $2::text`

	// These take a replica's topics and handlers as $2 and $3. added is those
	// that are not on record as running.
	mine  = `unnest($2::text[], $3::text[]) as mine (topic, handler)`
	added = `(select * from ` + mine + ` except
		select topic, handler from {{schema}}.handlers where service = $1::text and gone_at is null) as added`
	renewHandlersSQL = `with renewed as (
			insert into {{schema}}.handlers as h (service, topic, handler) select distinct $1::text, topic, handler from ` + mine + `
			on conflict (service, topic, handler) do update
			set seen_at = now(), gone_at = null, since = case when h.gone_at is null then h.since else now() end)
		select exists (select from ` + added + `)`

	// The judge, $3, must itself be on record just now, and on the server $4 that it knows.
	// A standby that has taken over may lack everyone's latest renewals.
	stale = `service = $1::text and seen_at < now() - $2::bigint * interval '1 microsecond' and ` + sidepool.StartedSQL + ` = $4::bigint
		and exists (select from {{schema}}.replicas where id = $3::text and seen_at > now() - $2::bigint / 2 * interval '1 microsecond')`
	retireSQL = `with forgotten as (delete from {{schema}}.handlers where service = $1::text and gone_at < now() - interval '30 days'),
		dead as (delete from {{schema}}.replicas where ` + stale + `)
		update {{schema}}.handlers set gone_at = now() where gone_at is null and ` + stale + ` returning topic, handler`
	droppedSQL = `select array(select topic from {{schema}}.handlers where service = $1::text
		group by topic having bool_and(gone_at is not null) order by topic)`
)

// Join records the replica. Every message that is published afterwards waits for its handlers.
func (r *Replica) Join(ctx context.Context) error {
	r.id = wire.NewID()
	if _, err := r.renew(ctx); err != nil {
		return fmt.Errorf("pgmill: record the handlers of service %q: %w", r.Name, err)
	}
	return nil
}

// renew reports whether it had to add a handler.
func (r *Replica) renew(ctx context.Context) (changed bool, err error) {
	host, _ := os.Hostname() // It is only shown.
	topics, handlers := r.pairs()
	b := sidepool.NewBatch()
	b.Queue(r.Schema.SQL(changeSQL), r.Name)
	b.Queue(r.Schema.SQL(renewReplicaSQL), r.Name, r.id, failure.Storable(host))
	b.Queue(r.Schema.SQL(renewServiceSQL), r.Name, r.Transport, r.PGMQQueue, r.KeyHeader)
	b.Queue(r.Schema.SQL(renewHandlersSQL), r.Name, topics, handlers).QueryRow(sidepool.Into(&changed))
	b.Queue(`select ` + sidepool.StartedSQL).QueryRow(sidepool.Into(&r.server))
	err = r.DB.Send(ctx, b)
	return changed, err
}

// Stay renews the record until ctx ends, and retires the handlers that nobody renews.
func (r *Replica) Stay(ctx context.Context) {
	defer r.Leave(ctx)
	outage := retry.Outage{Logger: r.Logger, What: "renew the record of handlers"}
	// After an outage every handler looks abandoned. So only a replica that has
	// itself been in touch for the whole time judges the others.
	inTouch, last := time.Now(), time.Now()
	for retry.Sleep(ctx, min(r.RetireAfter/6, 10*time.Second)) {
		server := r.server
		revived, err := r.renew(ctx)
		if err != nil || r.server != server || time.Since(last) > r.RetireAfter/2 {
			inTouch = time.Now()
		}
		if last = time.Now(); err == nil && revived {
			r.Resubscribe()
		}
		if time.Since(inTouch) >= r.RetireAfter {
			err = r.retire(ctx)
		}
		if err == nil {
			outage.Over()
		} else if ctx.Err() == nil {
			outage.Failed(err)
		}
	}
}

// Leave takes the replica off the record. Its handlers stay, since it may be back.
func (r *Replica) Leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	b := sidepool.NewBatch()
	b.Queue(r.Schema.SQL(leaveSQL), r.Name, r.id)
	_ = r.DB.Send(ctx, b) // Another replica removes a row that is not renewed.
}

func (r *Replica) retire(ctx context.Context) error {
	var dropped []string
	var gone []struct{ Topic, Handler string }
	b := sidepool.NewBatch()
	b.Queue(r.Schema.SQL(changeSQL), r.Name)
	b.Queue(r.Schema.SQL(retireSQL), r.Name, r.RetireAfter.Microseconds(), r.id, r.server).Query(func(rows pgx.Rows) (err error) {
		gone, err = pgx.CollectRows(rows, pgx.RowToStructByPos[struct{ Topic, Handler string }])
		return err
	})
	b.Queue(r.Schema.SQL(droppedSQL), r.Name).QueryRow(sidepool.Into(&dropped))
	if err := r.DB.Send(ctx, b); err != nil {
		return err
	}
	for _, g := range gone {
		r.Logger.Info("No replica runs a handler any more, so later messages do without it", watermill.LogFields{"topic": g.Topic, "handler": g.Handler})
	}
	if len(dropped) == 0 || len(gone) == 0 && slices.Equal(dropped, r.dropped) {
		return nil
	}
	r.dropped = nil
	return r.unsubscribe(ctx)
}

// unsubscribeTimeout is well within the time that a joining replica waits for a lock.
const unsubscribeTimeout = 3 * time.Second

// unsubscribe keeps replicas from joining meanwhile, or it could undo their subscription.
func (r *Replica) unsubscribe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, unsubscribeTimeout)
	defer cancel()
	return pgx.BeginTxFunc(ctx, r.DB, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		var dropped []string
		b := &pgx.Batch{}
		b.Queue(`select set_config('idle_in_transaction_session_timeout', '4s', true)`)
		b.Queue(r.Schema.SQL(relySQL), r.Name)
		b.Queue(r.Schema.SQL(droppedSQL), r.Name).QueryRow(sidepool.Into(&dropped))
		err := tx.SendBatch(ctx, b).Close()
		if err == nil && len(dropped) > 0 {
			err = r.Unsubscribe(ctx, dropped)
		}
		if err == nil {
			r.dropped = dropped
		}
		return err
	})
}
