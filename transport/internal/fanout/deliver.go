package fanout

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
)

// Deliver is the consumer.Deliver of a sealed hub. A message succeeds if all the
// handlers that are to get it do.
func (h *Hub) Deliver(turn consumer.Turn, deliveries []*consumer.Delivery) {
	stopped := map[int64]bool{} // The keys of the messages that did not succeed.
	for len(deliveries) > 0 {
		var run []*consumer.Delivery
		run, deliveries = nextRun(deliveries)
		h.deliverRun(turn, skipStopped(run, stopped))
		for _, d := range run {
			if d.Err != nil {
				stopped[keyOf(d)] = true
			}
		}
	}
}

func keyOf(d *consumer.Delivery) int64 { return delivery.OriginOf(d.Message.Context()).Key }

// nextRun splits off the messages of one topic that can go first, with each key in order.
func nextRun(deliveries []*consumer.Delivery) (run, rest []*consumer.Delivery) {
	if len(deliveries) == 1 {
		return deliveries, nil
	}
	first, waiting := deliveries[0], map[int64]bool{}
	for _, d := range deliveries {
		if key := keyOf(d); d.Topic == first.Topic && slices.Equal(d.Handlers, first.Handlers) && !waiting[key] {
			run = append(run, d)
		} else {
			rest, waiting[key] = append(rest, d), true
		}
	}
	return run, rest
}

// skipStopped returns the messages of the other keys.
func skipStopped(deliveries []*consumer.Delivery, stopped map[int64]bool) []*consumer.Delivery {
	if len(stopped) == 0 {
		return deliveries
	}
	return slices.DeleteFunc(slices.Clone(deliveries), func(d *consumer.Delivery) bool {
		if stopped[keyOf(d)] {
			d.Err = failure.ErrSkipped
		}
		return d.Err != nil
	})
}

// deliverRun gives messages to the handlers of batches first. So any other
// handler starts on a message only when all are done with the one before it.
func (h *Hub) deliverRun(turn consumer.Turn, run []*consumer.Delivery) {
	if len(run) == 0 {
		return
	}
	routes := h.topics[run[0].Topic]
	singles := make([]route, 0, len(routes))
	for _, r := range routes {
		switch {
		case !slices.ContainsFunc(r.handlers, func(name string) bool { return slices.Contains(run[0].Handlers, name) }):
		case r.batch != nil:
			h.deliverBatch(turn, r, run)
		default:
			singles = append(singles, r)
		}
	}
	if len(singles) == 0 {
		return
	}
	if len(run) == 1 {
		h.deliverKey(turn, singles, run)
		return
	}
	byKey := map[int64][]*consumer.Delivery{}
	for _, d := range run {
		byKey[keyOf(d)] = append(byKey[keyOf(d)], d)
	}
	var keys sync.WaitGroup
	for _, line := range byKey {
		keys.Go(func() { h.deliverKey(turn, singles, line) })
	}
	keys.Wait()
}

// deliverKey gives one key's messages to routes in turn, up to the first that fails.
func (h *Hub) deliverKey(turn consumer.Turn, routes []route, line []*consumer.Delivery) {
	h.slots <- struct{}{}
	defer func() { <-h.slots }()
	for i, d := range line {
		if i > 0 && line[i-1].Err != nil || isClosed(turn.Stopping) && d.Err == nil {
			d.Err = failure.ErrSkipped
		}
		if !skipped(d.Err) {
			deliverOne(turn, routes, d)
		}
	}
}

func deliverOne(turn consumer.Turn, routes []route, d *consumer.Delivery) {
	if len(routes) == 1 {
		routes[0].record(d, routes[0].offer(turn, d.Message))
		return
	}
	if i := slices.IndexFunc(routes, func(r route) bool { return r.ctx.Err() != nil }); i >= 0 {
		routes[i].record(d, errEnded)
		return
	}
	errs := make([]error, len(routes))
	var answers sync.WaitGroup
	for i, r := range routes {
		answers.Go(func() { errs[i] = r.offer(turn, d.Message) })
	}
	answers.Wait()
	for i, r := range routes {
		r.record(d, errs[i])
	}
}

// record adds a handler's result to a message's. A failure outweighs a skip.
func (r route) record(d *consumer.Delivery, err error) {
	switch {
	case err == nil, skipped(err) && d.Err != nil:
	case d.Err == nil, skipped(d.Err):
		d.Err, d.Failed = err, strings.Join(r.handlers, ", ")
	default:
		d.Err = errors.Join(d.Err, err)
	}
}

func skipped(err error) bool {
	return err == failure.ErrSkipped //nolint:errorlint // A handler's own error may wrap it.
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// errEnded has a message wait for a replica whose handlers all run.
var errEnded = failure.Unhandled(errors.New("a subscription to the topic has ended"))

// offer passes a copy of a message to the subscription, and waits for its answer.
func (s *subscription) offer(turn consumer.Turn, original *message.Message) error {
	if !s.inFlight.TryRLock() {
		return errEnded
	}
	defer s.inFlight.RUnlock()
	if s.ctx.Err() != nil {
		return errEnded
	}
	lifetime, cancel := context.WithCancel(original.Context())
	defer cancel()
	err := consumer.Turn{Stopping: s.ctx.Done(), Abandoned: turn.Abandoned}.Offer(s.out, clone(withValues{lifetime, s.ctx}, original))
	if err != nil && !skipped(err) && s.ctx.Err() != nil {
		return failure.Unhandled(err) // A shutdown uses up no attempt.
	}
	return err
}

// clone returns a message that a handler may change, delivered under ctx.
func clone(ctx context.Context, original *message.Message) *message.Message {
	msg := message.NewMessage(original.UUID, slices.Clone(original.Payload))
	msg.Metadata = maps.Clone(original.Metadata)
	origin := delivery.OriginOf(ctx)
	ctx = delivery.Begin(ctx, msg)
	delivery.SetOrigin(ctx, origin)
	msg.SetContext(ctx)
	return msg
}

// deliverBatch passes the handler the messages up to each key's first failure so far.
func (h *Hub) deliverBatch(turn consumer.Turn, r route, run []*consumer.Delivery) {
	var wanted []*consumer.Delivery
	var batch []*message.Message
	stopped := map[int64]bool{}
	for _, d := range run {
		if stopped[keyOf(d)] || skipped(d.Err) {
			d.Err = failure.ErrSkipped
		} else {
			wanted, batch = append(wanted, d), append(batch, clone(d.Message.Context(), d.Message))
		}
		stopped[keyOf(d)] = d.Err != nil
	}
	if len(batch) == 0 {
		return
	}
	h.slots <- struct{}{}
	defer func() { <-h.slots }()
	answer := make(chan []error, 1)
	go func() { answer <- r.call(batch) }()
	var results []error
	select {
	case results = <-answer:
	case <-turn.Abandoned:
		results = slices.Repeat([]error{failure.ErrSkipped}, len(batch))
	}
	for i, d := range wanted {
		if err := results[i]; skipped(err) {
			r.record(d, err)
		} else {
			r.record(d, failure.Safe(err))
		}
	}
}

// call returns a result for each message, whatever the handler does.
func (s *subscription) call(batch []*message.Message) (results []error) {
	defer func() {
		if value := recover(); value != nil {
			results = slices.Repeat([]error{failure.Panicked(value)}, len(batch))
		}
	}()
	if results = s.batch(batch); len(results) != len(batch) {
		return slices.Repeat([]error{failure.Config("SubscribeBatch", "the handler returned %d results for %d messages", len(results), len(batch))}, len(batch))
	}
	return results
}

// withValues is a message's context, which falls back on the values of the
// subscription's. It does not end with that one: a router cancels subscriptions
// first, and running handlers should get to finish.
type withValues struct {
	context.Context
	subscription context.Context
}

func (c withValues) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.subscription.Value(key)
}
