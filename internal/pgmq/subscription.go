package pgmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Subscription is what one instance wants of a queue.
type Subscription struct {
	Queue    Queue
	Patterns []string
	// Service, if set, is the only service that may read the queue. It may take
	// the queue over from FormerService.
	Service, FormerService string
	// UnbindAfter is how long an exact name that pgmill bound stays after
	// the last instance that lists it has stopped.
	UnbindAfter time.Duration
	// Create allows the record to be created.
	Create bool
}

// Bind claims the queue, which must exist, and binds it. Before it returns, the
// unrouted messages that were waiting for it are in it, if this role can move them.
func (s Subscription) Bind(ctx context.Context, db *sidepool.Pool) error {
	var first bool
	if s.Service != "" {
		before, err := ReadRoutes(ctx, db)
		first = err == nil && !before.Knows(s.Queue)
	}
	if err := s.renew(ctx, db); err != nil || len(s.Patterns) == 0 {
		return err
	}
	// Sweep tries again, and logs what fails. Publishers keep the order meanwhile.
	if r, _ := sweep(ctx, db, nil); first && r != nil && r.CanMove() {
		// If this fails, the copies are still in the queue's archive.
		_ = s.forgetCopies(ctx, db)
	}
	return ctx.Err()
}

// forgetCopies follows a service's first binding. Its queue has had a copy of each
// unrouted message, and will skip those of other topics. So it must get them
// again if it ever has a handler for them.
func (s Subscription) forgetCopies(ctx context.Context, db *sidepool.Pool) error {
	b := sidepool.NewBatch()
	b.Queue(`update `+Unrouted.Table()+` set headers = headers - '`+hCopied+`'
		where headers->>'`+hCopied+`' = $1::text and `+routingKey+` <> all($2::text[])`, s.Queue.name, s.Patterns)
	return send(ctx, db, b)
}

// Check returns ErrQueueTaken if Bind would, and changes nothing.
func (s Subscription) Check(ctx context.Context, db *sidepool.Pool) error {
	// Whether this role can bind is for Bind to say.
	if l, _ := readLayout(ctx, db); l.readsRecord() {
		return s.claim(ctx, db, false)
	}
	return nil
}

func (s Subscription) renew(ctx context.Context, db *sidepool.Pool) error {
	if s.Service == "" && len(s.Patterns) == 0 {
		return nil
	}
	l, err := openRecord(ctx, db, s.Create)
	if err != nil && (len(s.Patterns) > 0 || !errors.Is(err, ErrUnusable)) {
		return err
	}
	// A role that cannot write the record can still read a queue and use pgmq's topics.
	unrecorded := l.writesRecord()
	if s.Service != "" && l.readsRecord() {
		if err := s.claim(ctx, db, unrecorded == nil); err != nil {
			return err
		}
	}
	if len(s.Patterns) == 0 {
		return nil
	}
	if unrecorded != nil && !l.native {
		return fmt.Errorf("pgmqpubsub: this pgmq has no topics, so pgmill records the bindings: %w", unrecorded)
	}
	var entries []entry
	for _, pattern := range slices.Compact(slices.Sorted(slices.Values(s.Patterns))) {
		entries = append(entries, entry{Kind: kindBinding, Queue: s.Queue.name, Pattern: pattern, Native: l.native})
	}
	b := change()
	if l.native {
		bindNatively(b, entries)
	}
	if unrecorded == nil {
		put(b, entries, "true")
	}
	if err := send(ctx, db, b); err != nil {
		return fmt.Errorf("pgmqpubsub: bind queue %q: %w", s.Queue, err)
	}
	return nil
}

// bindNatively queues the statement that adds bindings to pgmq's table. Their
// bound_at marks them as pgmill's, and keeps them from clients that unbind by age.
// One that is there already stays its maker's.
func bindNatively(b *pgx.Batch, entries []entry) {
	queues, patterns := make([]string, len(entries)), make([]string, len(entries))
	for i, e := range entries {
		queues[i], patterns[i] = e.Queue, e.Pattern
	}
	b.Queue(`insert into `+bindingsTable+` (queue_name, pattern, bound_at)
		select unnest($1::text[]), unnest($2::text[]), `+never+` on conflict do nothing`, queues, patterns)
}

// claim makes the service the queue's owner, unless another is. While an owner
// names its former service, that one's instances may still read.
func (s Subscription) claim(ctx context.Context, db *sidepool.Pool, write bool) error {
	var owner, former string
	e := entry{Kind: kindOwner, Queue: s.Queue.name, Service: s.Service, Former: s.FormerService}
	b := sidepool.NewBatch()
	if write {
		put(b, []entry{e}, `old.message->>'service' in (excluded.message->>'service', excluded.message->>'former')`)
	}
	b.Queue(`select coalesce(max(message->>'service'), ''), coalesce(max(message->>'former'), '') from `+recordTable+` where msg_id = $1::bigint`,
		e.id()).QueryRow(sidepool.Into(&owner, &former))
	if err := send(ctx, db, b); err != nil {
		return fmt.Errorf("pgmqpubsub: claim queue %q: %w", s.Queue, err)
	}
	if owner == "" || owner == s.Service || owner == s.FormerService || former == s.Service {
		return nil
	}
	return fmt.Errorf("%w: %q is the queue of service %q, and %q would take its messages. "+
		"Leave out pgmq.publisher.queue and pgmq.subscriber.queue, so that each service has its own queue and gets every event that it handles. "+
		"If %[3]q was renamed to %[4]q, set pgmq.subscriber.formerService to %[3]q", ErrQueueTaken, s.Queue, owner, s.Service)
}

// handOver puts the bindings that were recorded before pgmq had topics in pgmq's
// table, those of stopped services too. Until then they hold from the record.
func (r *Routes) handOver(ctx context.Context, db *sidepool.Pool) error {
	if !r.layout.native || r.layout.writesRecord() != nil ||
		!slices.ContainsFunc(r.entries, func(e entry) bool { return e.Kind == kindBinding && !e.Native }) {
		return nil
	}
	b := change()
	b.Queue(`with handed as (
			update ` + recordTable + ` set message = message || '{"native": true}'
			where message->>'kind' = 'binding' and message->'native' is null and message->>'queue' in (select queue_name from pgmq.meta)
			returning message)
		insert into ` + bindingsTable + ` (queue_name, pattern, bound_at)
		select message->>'queue', message->>'pattern', ` + never + ` from handed on conflict do nothing`)
	return send(ctx, db, b)
}

// Keep renews the subscription until ctx ends, and removes the exact names that
// no instance has renewed for UnbindAfter.
func (s Subscription) Keep(ctx context.Context, db *sidepool.Pool, logger watermill.LoggerAdapter) {
	outage := retry.Outage{Logger: logger, What: "renew bindings"}
	interval := s.UnbindAfter / 4
	// After an outage every binding looks abandoned. The other instances get two
	// rounds to renew theirs before this one removes any.
	for rounds, last := 1, time.Now(); retry.Sleep(ctx, interval); last = time.Now() {
		if time.Since(last) > 2*interval {
			rounds = 0
		}
		var unbound []string
		err := s.renew(ctx, db)
		if err == nil && rounds >= 2 {
			unbound, err = s.Queue.unbind(ctx, db, `message->>'pattern' !~ '[*#]' and vt < now() - $2::bigint * interval '1 microsecond'`, s.UnbindAfter.Microseconds())
		}
		if rounds++; err == nil {
			outage.Over()
		} else if rounds = 0; ctx.Err() == nil {
			outage.Failed(err)
		}
		if len(unbound) > 0 {
			logger.Info("Unbound names that no instance handles", watermill.LogFields{"names": unbound})
		}
	}
}

// Release forgets the queue's owner, and removes all that pgmill bound to it.
// It is for a service that is gone for good. What is in the queue stays.
func (q Queue) Release(ctx context.Context, db *sidepool.Pool) error {
	l, err := readLayout(ctx, db)
	if err != nil || l.record.Kind == "" {
		return err
	}
	if _, err := q.unbind(ctx, db, `true`); err != nil {
		return err
	}
	b := change()
	b.Queue(`with owner as (delete from `+recordTable+` where msg_id = $1::bigint returning message->>'service' as service)
		delete from `+recordTable+` where message->>'kind' = 'publication' and message->>'service' in (select service from owner)`,
		entry{Kind: kindOwner, Queue: q.name}.id())
	return send(ctx, db, b)
}

// unbind removes the recorded bindings that meet a condition, whose arguments
// start at $2, and returns their patterns.
func (q Queue) unbind(ctx context.Context, db *sidepool.Pool, condition string, args ...any) (unbound []string, err error) {
	l, err := readLayout(ctx, db)
	if err != nil || l.writesRecord() != nil {
		return nil, err
	}
	chosen := recordTable + ` where message->>'kind' = 'binding' and message->>'queue' = $1::text and ` + condition
	args = append([]any{q.name}, args...)
	if found, err := texts(ctx, db, `select '' from `+chosen+` limit 1`, args...); len(found) == 0 {
		return nil, err
	}
	remove := `delete from ` + chosen + ` returning message->>'pattern' as pattern`
	b := change()
	if l.native {
		// pgmq's table has no primary key, without which a published table refuses deletes.
		b.Queue(`do ` + queue.Literal(`begin if `+unidentifiedSQL+` then `+ifAllowed(identifySQL)+` end if; end`))
		remove = `with forgotten as (` + remove + `)
			delete from ` + bindingsTable + ` where queue_name = $1::text and pattern in (select pattern from forgotten) and bound_at = ` + never + `
			returning pattern`
	}
	b.Queue(remove, args...).Query(func(rows pgx.Rows) (err error) {
		unbound, err = pgx.CollectRows(rows, pgx.RowTo[string])
		return err
	})
	if err = send(ctx, db, b); pgerr.Code(err) == pgerrcode.ObjectNotInPrerequisiteState {
		err = fmt.Errorf("%w; as its owner run: %s", err, identifySQL)
	}
	if err != nil {
		return nil, fmt.Errorf("pgmqpubsub: unbind queue %q: %w", q, err)
	}
	return unbound, nil
}

const (
	unidentifiedSQL = `exists (select from pg_catalog.pg_publication_tables, pg_catalog.pg_class c
		where schemaname = 'pgmq' and tablename = 'topic_bindings' and c.oid = to_regclass('` + bindingsTable + `') and relreplident = 'd'
			and not exists (select from pg_catalog.pg_index where indrelid = c.oid and indisprimary))`
	identifySQL = `alter table ` + bindingsTable + ` replica identity using index topic_bindings_unique_pattern_queue;`
)
