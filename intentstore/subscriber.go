package intentstore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
)

var errNoMiddleware = failure.Config("handler",
	"it answered outside the intent's transaction; add it to the router as runner.Handler(fn), or give a processor's handler runner.Middleware")

type subscription struct {
	ctx context.Context
	out chan *message.Message
	// sending is held for reading by senders, and for writing to close out.
	sending sync.RWMutex
}

// An offer is one delivery of a job to a subscription. It travels in the
// message's context, and tells the middleware that the job has its slot.
type offer struct {
	*job
	// entered is set by the middleware, or by a sender that has stopped waiting for it.
	entered atomic.Bool
	// result takes what the middleware made of the job.
	result chan error
}

// offerKey is particular to a runner, since several may wrap one handler.
type offerKey struct{ runner *Runner }

// Subscribe delivers the commands of a topic, several at a time, whichever
// instance dispatched them. The handler must run in [Runner.Handler] or under
// [Runner.Middleware]. Subscriptions to one topic are offered each command in turn,
// until one has a handler for it.
func (r *Runner) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	if r.config.Transport != nil {
		return nil, failure.Config("Transport", "it is set, so subscribe to that transport and not to the runner")
	}
	if err := checkName("Topic", topic); err != nil {
		return nil, err
	}
	if !r.enter() {
		return nil, failure.ErrClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	sub := &subscription{ctx: ctx, out: make(chan *message.Message)}
	r.mu.Lock()
	r.subscriptions[topic] = append(r.subscriptions[topic], sub)
	r.unregistered.Store(true)
	r.mu.Unlock()
	go func() {
		defer r.work.Done()
		select {
		case <-ctx.Done():
		case <-r.ctx.Done():
		}
		cancel()
		r.unsubscribe(topic, sub)
	}()
	// An outage is waited out by the resumer. A refusal would only repeat.
	if err := r.register(ctx); isRefusal(err) {
		cancel()
		return nil, err
	} else if err != nil {
		r.unregistered.Store(true)
	}
	r.resumer.wake()
	return sub.out, nil
}

func (r *Runner) unsubscribe(topic string, sub *subscription) {
	r.mu.Lock()
	// Deliveries in progress still read the old slice.
	r.subscriptions[topic] = slices.DeleteFunc(slices.Clone(r.subscriptions[topic]), func(s *subscription) bool { return s == sub })
	if len(r.subscriptions[topic]) == 0 {
		delete(r.subscriptions, topic)
	}
	r.mu.Unlock()
	sub.sending.Lock()
	defer sub.sending.Unlock()
	close(sub.out)
}

func (r *Runner) topics() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Keys(r.subscriptions))
}

// deliver offers a job to the subscriptions of its topic.
func (r *Runner) deliver(j *job, intent Intent) {
	r.mu.Lock()
	subs := r.subscriptions[j.topic]
	r.mu.Unlock()
	var again outcome
	for _, sub := range subs {
		switch err := r.offer(j, intent, sub); {
		case err == nil:
			return
		case errors.Is(err, errNoHandler):
			again = outcome{cause: err, pass: true}
		case sub.ctx.Err() == nil && j.ctx.Err() == nil && r.ctx.Err() == nil:
			r.postpone(outcome{cause: err, delay: r.config.RetryDelay}, j.HandOver)
			return
		}
	}
	r.postpone(again, j.HandOver)
}

// offer returns nil if the hand-over was dealt with, and otherwise why it was not taken over.
func (r *Runner) offer(j *job, intent Intent, sub *subscription) error {
	o, offered := &offer{job: j, result: make(chan error, 1)}, time.Now()
	msg := newMessage(sub.ctx, intent.ID, intent.Payload, intent.Metadata)
	ctx := delivery.Begin(context.WithValue(intents.With(sub.ctx, &intents.Run{ID: j.ID}), offerKey{r}, o), msg)
	delivery.SetOrigin(ctx, delivery.Origin{Topic: j.topic})
	msg.SetContext(ctx)
	if !sub.send(j.ctx, msg) {
		return context.Canceled
	}

	var bypassed *outcome
	select {
	case err := <-o.result:
		return err
	case <-msg.Acked():
		bypassed = &outcome{cause: errNoMiddleware, keep: true}
	case <-msg.Nacked():
		outage := r.store.side.Trouble(j.ctx, offered) != nil
		bypassed = new(failed(r.policy(j.topic).retry(r.config), delivery.Reason(ctx), intent.Attempts, outage))
	case <-sub.ctx.Done():
	case <-j.ctx.Done():
	}
	if o.entered.Swap(true) {
		return <-o.result
	}
	if bypassed == nil || !bypassed.keep && sub.ctx.Err() != nil {
		return context.Canceled
	}
	r.settle(j.ticket, *bypassed)
	return nil
}

func (s *subscription) send(ctx context.Context, msg *message.Message) bool {
	s.sending.RLock()
	defer s.sending.RUnlock()
	if s.ctx.Err() != nil {
		return false
	}
	select {
	case s.out <- msg:
		return true
	case <-s.ctx.Done():
	case <-ctx.Done():
	}
	return false
}
