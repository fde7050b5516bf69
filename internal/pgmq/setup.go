package pgmq

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Ensure makes sure that the queue exists and can serve a use. It works outside
// any transaction of the caller's.
func (q Queue) Ensure(ctx context.Context, db *sidepool.Pool, use Use, create bool) (Shape, error) {
	f, err := q.establish(ctx, db, use, create)
	if err == nil {
		err = f.allows(use)
	}
	return f.Shape, err
}

func (q Queue) establish(ctx context.Context, db *sidepool.Pool, use Use, create bool) (Found, error) {
	found, err := look(ctx, db, q.name)
	if err != nil {
		return Found{}, fmt.Errorf("pgmqpubsub: look at queue %q: %w", q, err)
	}
	f := found[0]
	switch {
	case f.Exists && (f.Archive || use == Writing):
		if !f.Listed {
			err = q.run(ctx, db, ifAllowed(q.listSQL()))
		}
	case !create:
		return f, q.missing()
	default:
		if err = q.run(ctx, db, q.createSQL()); err == nil {
			return q.establish(ctx, db, use, false)
		}
		err = fmt.Errorf("%w; creating it failed: %w", q.missing(), err)
	}
	return f, err
}

func (q Queue) missing() error {
	return fmt.Errorf("%w: %q; run select pgmq.create('%s')", ErrQueueMissing, q, q)
}

// Verify returns why a queue that exists cannot serve a use.
func (q Queue) Verify(ctx context.Context, db *sidepool.Pool, use Use) error {
	found, err := look(ctx, db, q.name)
	if err != nil || !found[0].Exists {
		return err
	}
	return found[0].allows(use)
}

// run runs PL/pgSQL under the lock that newer versions of pgmq take themselves
// to create or drop the queue.
func (q Queue) run(ctx context.Context, db *sidepool.Pool, body string) error {
	b := sidepool.NewBatch()
	b.Queue(`select pg_advisory_xact_lock(hashtext('pgmq.queue_' || $1::text))`, q.name)
	b.Queue(`do ` + queue.Literal(`begin `+body+` end`))
	return send(ctx, db, b)
}

func absent(relation string) string { return `to_regclass(` + queue.Literal(relation) + `) is null` }

// ifAllowed runs statements that only improve a queue, unless the role or the
// server cannot.
func ifAllowed(statements string) string {
	return ` begin ` + statements + ` exception when insufficient_privilege or feature_not_supported then null; end; `
}

// createSQL makes the tables that are missing.
//
// pgmq.create must never run on a whole queue: it would wait for every open
// transaction that sent to it, the caller's own included.
//
// lz4 takes a fraction of the time of the default compression. What is recorded
// under the name of a queue that was dropped does not apply to the new one.
func (q Queue) createSQL() string {
	const lz4 = ` alter message set compression lz4, alter headers set compression lz4;`
	return `if ` + absent(q.Table()) + ` or ` + absent(q.archive()) + ` then ` +
		ifAllowed(`if not `+absent(recordTable)+` and `+absent(q.Table())+`
			and not exists (select from pgmq.meta where queue_name = `+queue.Literal(q.name)+`) then
			delete from `+recordTable+` where message->>'queue' = `+queue.Literal(q.name)+`;
		end if;`) +
		`perform pgmq.create(` + queue.Literal(q.name) + `);` +
		ifAllowed(q.indexSQL()) + ifAllowed(q.detachSQL()) +
		ifAllowed(`alter table `+q.Table()+lz4+` alter table `+q.archive()+lz4) +
		`end if;`
}

// indexSQL adds pgmill's index. It looks first, since "if not exists" takes a lock.
func (q Queue) indexSQL() string {
	name, on := `pgmill_dead_`, q.archive()+` (msg_id) where `+queue.IsDead
	if q == Unrouted {
		name, on = `pgmill_keys_`, q.Table()+` ((`+routingKey+`), msg_id)`
	}
	return `if ` + absent(q.table(name)) + ` then create index ` + strings.TrimPrefix(q.table(name), `pgmq.`) + ` on ` + on + `; end if;`
}

// detachSQL takes the queue out of the extension, as pgmq 1.6 does when it is
// installed. pg_dump leaves out whatever is in an extension.
func (q Queue) detachSQL() string {
	return `declare part text; begin
		for part in select type || ' ' || identity from pg_catalog.pg_depend, pg_identify_object(classid, objid, 0)
			where classid = 'pg_catalog.pg_class'::regclass and deptype = 'e' and objid in (to_regclass(` + queue.Literal(q.Table()) + `),
				to_regclass(` + queue.Literal(q.archive()) + `), to_regclass(pg_get_serial_sequence(` + queue.Literal(q.Table()) + `, 'msg_id')))
		loop
			execute 'alter extension pgmq drop ' || part;
		end loop;
	end;`
}

// listSQL gives the queue its row in pgmq.meta, which pgmq 1.5.1 does not dump.
func (q Queue) listSQL() string {
	return `insert into pgmq.meta (queue_name, is_partitioned, is_unlogged)
		select ` + queue.Literal(q.name) + `, relkind = 'p', relpersistence = 'u' from pg_catalog.pg_class
		where oid = to_regclass(` + queue.Literal(q.Table()) + `)
			and not exists (select from pgmq.meta where lower(queue_name) = lower(` + queue.Literal(q.name) + `));`
}

// Mend makes the queue's tables and its row in pgmq.meta agree, and gets it
// into dumps. It takes the role that owns the queue and the extension.
func (q Queue) Mend(ctx context.Context, db *sidepool.Pool) error {
	body := q.createSQL() + q.listSQL() + q.detachSQL()
	if q == Unrouted {
		body += q.indexSQL()
	}
	if err := q.run(ctx, db, body); err != nil {
		return fmt.Errorf("mend queue %q: %w", q, err)
	}
	return nil
}

// MendAll mends every queue that needs it, and returns those. It also creates
// Record and Unrouted, for roles that cannot. Without pgmq it does nothing.
func MendAll(ctx context.Context, db *sidepool.Pool) (mended []Queue, err error) {
	if in, err := Inspect(ctx, db); err != nil || !in.Headers {
		return nil, err
	}
	errs := []error{Record.Mend(ctx, db), Unrouted.Mend(ctx, db)}
	found, err := Survey(ctx, db)
	for _, f := range found {
		if f.Exists && f.Archive && f.Listed && !f.NotDumped {
			continue
		}
		if err := f.Queue.Mend(ctx, db); err != nil {
			errs = append(errs, err)
		} else {
			mended = append(mended, f.Queue)
		}
	}
	return mended, errors.Join(append(errs, err)...)
}
