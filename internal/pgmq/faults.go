package pgmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Fault is something for an operator to put right.
type Fault struct {
	// Queue is the zero Queue if the fault is not one queue's.
	Queue Queue
	// Problem says what is wrong. Fix is empty if Problem says what to do too.
	Problem, Fix string
	// Mendable says that MendAll puts it right, and NotDumped that it is about backups.
	Mendable, NotDumped bool
}

const mendFix = "As the owner of pgmq, run: pgmill migrate"

// Faults returns what is wrong with pgmq's tables.
func Faults(ctx context.Context, db *sidepool.Pool) (faults []Fault, err error) {
	found, err := surveyAll(ctx, db)
	if err != nil || len(found) == 0 {
		return nil, err
	}
	for _, f := range found {
		mendable := func(notDumped bool, format string) {
			faults = append(faults, Fault{f.Queue, fmt.Sprintf(format, f.Queue), mendFix, true, notDumped})
		}
		switch {
		case !f.Exists || !f.Archive:
			mendable(false, "queue %q has lost its table or its archive")
		case !f.Listed:
			mendable(false, "queue %q has no row in pgmq.meta, so pgmq does not list it")
		}
		if f.NotDumped {
			mendable(true, "pg_dump leaves out queue %q with all its messages and dead letters, because it is part of the pgmq extension")
		}
		if f.Unusable != nil {
			faults = append(faults, Fault{Queue: f.Queue, Problem: strings.TrimPrefix(f.Unusable.Error(), ErrUnusable.Error()+": ")})
		}
	}
	stuck, err := texts(ctx, db, `select '' where `+unidentifiedSQL+` and not pg_has_role((select relowner from pg_catalog.pg_class
		where oid = to_regclass('`+bindingsTable+`')), 'usage')`)
	if len(stuck) > 0 {
		faults = append(faults, Fault{Problem: "nothing can be unbound, because " + bindingsTable + " is in a publication and has no replica identity", Fix: identifySQL})
	}
	return faults, err
}

// Publication is where a service sends its messages.
type Publication struct {
	Service string
	// Topic is one that it has published, or empty for its settings alone.
	Topic string
	// Queues are the named queues that get every message. With none, it sends by topic.
	Queues []string
}

// MaxPublications is how many topics are recorded for a service, which may make
// them up as it goes.
const MaxPublications = 256

// Note records a publication, and forgets those of the service that went
// elsewhere. It does nothing for a role that cannot write the record.
func (p Publication) Note(ctx context.Context, db *sidepool.Pool, create bool) error {
	l, err := openRecord(ctx, db, create)
	if err != nil && !errors.Is(err, ErrUnusable) {
		return err
	}
	if l.writesRecord() != nil {
		return nil
	}
	b := change()
	b.Queue(`delete from `+recordTable+` where msg_id in (
		select msg_id from (
			select msg_id, message, row_number() over (order by vt desc) as age from `+recordTable+`
			where message->>'kind' = 'publication' and message->>'service' = $1::text) as own
		where age >= $3::int or coalesce(message->'queues', '[]') <> to_jsonb(coalesce($2::text[], '{}')))`, p.Service, p.Queues, MaxPublications)
	put(b, []entry{{Kind: kindPublication, Service: p.Service, Topic: failure.Storable(p.Topic), Queues: p.Queues}}, "true")
	return send(ctx, db, b)
}

// Unreachable names the subscriptions that miss messages because a service sends
// to named queues without theirs. configured replaces what is recorded of the
// same services' queues.
func (r *Routes) Unreachable(configured ...Publication) (faults []Fault) {
	all := slices.Clone(configured)
	for _, e := range r.entries {
		if e.Kind != kindPublication {
			continue
		}
		p := Publication{e.Service, e.Topic, e.Queues}
		if i := slices.IndexFunc(configured, func(c Publication) bool { return c.Service == p.Service }); i >= 0 {
			p.Queues = configured[i].Queues
		}
		all = append(all, p)
	}
	for _, b := range r.Bindings {
		services := b.missedBy(all, r.Owners[b.Queue])
		if len(services) == 0 {
			continue
		}
		subscriber := fmt.Sprintf("queue %q", b.Queue)
		if owner := r.Owners[b.Queue]; owner != "" {
			subscriber = fmt.Sprintf("service %q (queue %q)", owner, b.Queue)
		}
		faults = append(faults, Fault{
			Queue:   b.Queue,
			Problem: fmt.Sprintf("%s subscribes to %q, but the publishers %q send only to other queues", subscriber, b.Pattern, services),
			Fix:     fmt.Sprintf("In those services, leave out pgmq.publisher.queue and queues, or add %q to pgmq.publisher.queues.", b.Queue),
		})
	}
	return faults
}

// missedBy returns the services whose messages the binding wants and does not
// get. Where no service is known to publish its topic, any other than its owner
// might, so it is missed only if all of them leave it out.
func (b Binding) missedBy(all []Publication, owner string) (services []string) {
	reaches := func(p Publication) bool { return len(p.Queues) == 0 || slices.Contains(p.Queues, b.Queue.name) }
	sources := slices.DeleteFunc(slices.Clone(all), func(p Publication) bool { return p.Topic == "" || !b.matches(RoutingKey(p.Topic)) })
	if len(sources) == 0 {
		sources = slices.DeleteFunc(slices.Clone(all), func(p Publication) bool { return p.Service == owner && owner != "" })
		if slices.ContainsFunc(sources, reaches) {
			return nil
		}
	}
	for _, p := range slices.DeleteFunc(sources, reaches) {
		services = append(services, p.Service)
	}
	slices.Sort(services)
	return slices.Compact(services)
}
