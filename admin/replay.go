package admin

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
)

// Replay says which past events one service is to get.
type Replay struct {
	// Service is a service or a pgmq queue. Schema is needed if several schemas have it.
	Service, Schema string
	// Topics is by default all that the service, or else Handlers, handle.
	Topics []string
	// Handlers alone get the events. By default each event goes to the handlers that
	// were added after it was published, so that the others see nothing twice. In
	// either case the inbox drops an event that a handler has applied. They must be
	// named for events from before the schema began to record handlers.
	Handlers []string
	// Since and Before bound when the events were published.
	Since, Before time.Time
	// DryRun only counts.
	DryRun bool
}

// A batch ends at so many events or bytes.
const replayEvents, replayBytes = 1000, 16 << 20

// Replay adds past events to the end of one service's queue, oldest first and under
// their own message ids. No other service sees them. They are those that pgmq's
// archives, the outbox's retention and the sql transport's log still have.
//
// The result's Changed counts the events that were queued, and Skipped those that
// every handler has had. progress may be nil, and otherwise gets the result so far.
// A replay that was interrupted can be run again.
func (a *Admin) Replay(ctx context.Context, r Replay, progress func(Result)) (total Result, err error) {
	set, err := a.open(ctx, Filter{})
	if err != nil {
		return total, err
	}
	to, handlers, err := r.find(ctx, set)
	if err != nil {
		return total, err
	}
	topics := slices.Sorted(maps.Keys(handlers))
	recorded, err := r.recordedSince(ctx, set, to)
	if err != nil {
		return total, err
	}

	var batch []entries.Copy
	size := 0
	flush := func() error {
		if !r.DryRun && len(batch) > 0 {
			if err := set.Enqueue(context.WithoutCancel(ctx), to, batch); err != nil {
				return err
			}
		}
		if total.Changed += int64(len(batch)); progress != nil {
			progress(total)
		}
		batch, size = batch[:0], 0
		return nil
	}
	// What is delivered from now on reaches the service anyway, or is its own doing.
	now, err := set.Now(ctx)
	if err != nil {
		return total, err
	}
	for e, err := range set.History(ctx, to, Filter{Since: r.Since, AsOf: now}, topics) {
		if err != nil {
			return total, err
		}
		if e.Created.Before(r.Since) || !r.Before.IsZero() && !e.Created.Before(r.Before) {
			continue
		}
		if e.Created.Before(recorded) {
			return total, failure.Config("Handlers", "must be named, because it is not known which of them had the events from before %s, when pgmill began to record handlers",
				recorded.UTC().Format(time.RFC3339))
		}
		only := r.recipients(handlers[e.Topic], e.Created)
		if only == nil && handlers[e.Topic] != nil {
			total.Skipped++
			continue
		}
		batch, size = append(batch, entries.Copy{Topic: e.Topic, Message: e.Message, Only: only}), size+len(e.Message.Payload)
		if len(batch) >= replayEvents || size >= replayBytes {
			if err := flush(); err != nil {
				return total, err
			}
		}
	}
	err = flush()
	return total, err
}

// recordedSince returns when the service's schema began to record handlers, or zero
// if the replay does not go by that record. Every handler seems newer than an event
// from before then, also one that has had it.
func (r Replay) recordedSince(ctx context.Context, set *entries.Set, to entries.Service) (time.Time, error) {
	if len(r.Handlers) > 0 || to.Schema == "" {
		return time.Time{}, nil
	}
	in, err := schema.Parse(to.Schema)
	if err != nil {
		return time.Time{}, err
	}
	found, err := entries.Select[struct{ At time.Time }](ctx, set, in.SQL(`select min(applied_at) from {{schema}}.migrations where version >= 8`))
	if err != nil {
		return time.Time{}, err
	}
	return found[0].At, nil
}

// recipients returns those of a topic's handlers that an event goes to.
func (r Replay) recipients(handlers []Handler, published time.Time) (names []string) {
	for _, h := range handlers {
		if len(r.Handlers) > 0 || h.Since.After(published) {
			names = append(names, h.Name)
		}
	}
	return names
}

// find returns the service, and the handlers that may get events by topic. A queue
// whose reader has recorded nothing has the topics alone.
func (r Replay) find(ctx context.Context, set *entries.Set) (to entries.Service, byTopic map[string][]Handler, err error) {
	matches := slices.DeleteFunc(slices.Clone(set.Services), func(s entries.Service) bool {
		return s.Name != r.Service && cmp.Or(s.PGMQQueue, s.Name) != r.Service || cmp.Or(r.Schema, s.Schema) != s.Schema
	})
	byTopic = map[string][]Handler{}
	switch {
	case len(matches) > 1:
		return to, nil, failure.Config("Schema", "must be set, because %q and %q both have a service %.64q", matches[0].Schema, matches[1].Schema, r.Service)
	case len(matches) == 1:
	case !slices.ContainsFunc(set.Queues, func(q entries.PGMQQueue) bool { return q.String() == r.Service && q.Exists }):
		return to, nil, notFound(set, "service or queue", r.Service)
	case len(r.Topics) == 0 || len(r.Handlers) > 0:
		return to, nil, failure.Config("Topics", "must be set, and no handlers, because the reader of queue %.64q has recorded none", r.Service)
	default:
		for _, topic := range r.Topics {
			byTopic[failure.Storable(topic)] = nil
		}
		return entries.Service{PGMQQueue: r.Service}, byTopic, nil
	}

	to = matches[0]
	var errs []error
	handlers, err := entries.FromEach[ownedHandler](ctx, set, &errs, handlersSQL)
	if err := errors.Join(append(errs, err)...); err != nil {
		return to, nil, err
	}
	chosen := func(list []string, item string) bool { return len(list) == 0 || slices.Contains(list, item) }
	var names []string
	for _, h := range handlers {
		// A broadcast is news, so the past is not relayed unless that is asked for.
		if len(r.Handlers) == 0 && strings.HasPrefix(h.Name, consumer.RelayPrefix) {
			continue
		}
		if h.owned == (owned{to.Schema, to.Name}) && !h.Gone && chosen(r.Topics, h.Topic) && chosen(r.Handlers, h.Name) {
			byTopic[h.Topic], names = append(byTopic[h.Topic], h.Handler), append(names, h.Name)
		}
	}
	for _, name := range r.Handlers {
		if !slices.Contains(names, name) {
			return to, nil, failure.Config("Handlers", "service %q has no handler %.200q for these topics; deploy it first", to.Name, name)
		}
	}
	for _, topic := range r.Topics {
		if byTopic[topic] == nil {
			return to, nil, failure.Config("Topics", "service %q has no such handler for %.200q; deploy it first", to.Name, topic)
		}
	}
	if len(byTopic) == 0 {
		return to, nil, failure.Config("Service", "%q has no handlers; deploy one first", to.Name)
	}
	return to, byTopic, nil
}
