package intake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// patience is how long a message waits for room. Watermill does not say what a
	// subscriber's ack deadline is, and those in common use are ten seconds or more.
	patience = 2 * time.Second
	// standbyPoll is how often, at least, a replica asks for a lease that another holds.
	standbyPoll = time.Second
)

var errEnded = errors.New("the subscriber closed its channel")

// Source is a Watermill subscriber to take messages from.
type Source struct {
	// Name is the same on all replicas, and tells a service's sources apart.
	Name       string
	Subscriber message.Subscriber
	Topics     []string
	// ByName queues a message under its name header, if it has one, and not its topic.
	ByName bool
	// Shared says that a topic carries those of all services, as SharedPublisher sends them.
	Shared bool
	// EveryReplica subscribes without a lease. Replicas that share a topic store its
	// messages out of order, so by default one at a time subscribes.
	EveryReplica bool
}

// Subscriptions are renewed whenever they end.
type Subscriptions struct {
	running sync.WaitGroup
	down    sync.Map // From a *follower that cannot subscribe to its error.
}

// Wait returns once the subscriptions' context has ended, and they with it.
func (s *Subscriptions) Wait() { s.running.Wait() }

// Err returns why a subscription cannot be renewed, or nil.
func (s *Subscriptions) Err() (err error) {
	s.down.Range(func(_, why any) bool {
		err, _ = why.(error)
		return false
	})
	return err
}

// Follow subscribes to the sources, and stores their messages until ctx ends.
func (in *Intake) Follow(ctx context.Context, all *Subscriptions, sources ...Source) error {
	if len(sources) == 0 {
		return nil
	}
	if err := in.Schema.Require(ctx, in.DB, "intakes"); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	for _, source := range sources {
		// No other process can take over what is published to this one's memory.
		if _, inMemory := source.Subscriber.(*gochannel.GoChannel); inMemory {
			source.EveryReplica = true
		}
		for _, topic := range source.Topics {
			f := &follower{Intake: in, Source: source, topic: topic, owner: wire.NewID()}
			first, err := f.subscribe(ctx)
			if err != nil {
				cancel()
				all.Wait()
				return err
			}
			all.running.Go(func() { f.run(ctx, first, all) })
		}
	}
	context.AfterFunc(ctx, cancel)
	return nil
}

// follower takes one topic from a source.
type follower struct {
	*Intake
	Source
	topic, owner string
}

func (f *follower) key() string { return f.Name + " " + f.topic }

type subscription struct {
	messages <-chan *message.Message
	cancel   context.CancelFunc
	asked    time.Time // For the lease.
}

// subscribe returns nil if another replica holds the lease.
func (f *follower) subscribe(ctx context.Context) (*subscription, error) {
	s := &subscription{asked: time.Now()}
	attempt, cancel := Lingering(ctx)
	defer cancel()
	held, err := f.hold(attempt, acquireSQL, f.Lease)
	if held {
		// It outlives ctx, so that the subscriber still takes the last acks.
		var life context.Context
		life, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
		defer context.AfterFunc(ctx, s.cancel)()
		if s.messages, err = f.Subscriber.Subscribe(life, f.topic); err == nil {
			return s, nil
		}
		s.cancel()
		f.release(ctx)
	}
	if err != nil {
		err = fmt.Errorf("pgmill: subscribe to %q of %s: %w", f.topic, f.Name, failure.Safe(err))
	}
	return nil, err
}

// hold runs a statement that sets the lease, and reports whether it is this replica's.
func (f *follower) hold(ctx context.Context, query string, d time.Duration) (bool, error) {
	if f.EveryReplica {
		return true, nil
	}
	var held int64
	b := sidepool.NewBatch()
	b.Queue(f.Schema.SQL(query), f.Service, f.key(), f.owner, d.Microseconds()).Exec(sidepool.Affected(&held))
	err := f.DB.Send(ctx, b)
	return err == nil && held > 0, err
}

func (f *follower) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewell)
	defer cancel()
	_, _ = f.hold(ctx, renewSQL, 0) // Otherwise it runs out.
}

func (f *follower) run(ctx context.Context, s *subscription, all *Subscriptions) {
	defer all.down.Delete(f)
	outage := retry.Outage{Logger: f.Logger, What: fmt.Sprintf("receive %q from %s", f.topic, f.Name)}
	for {
		var err error
		if s != nil {
			err = f.serve(ctx, s, outage.Over)
		}
		if err != nil {
			outage.Wait(ctx, err)
		} else {
			retry.Sleep(ctx, min(standbyPoll, f.Lease/4))
		}
		for {
			if ctx.Err() != nil {
				return
			}
			if s, err = f.subscribe(ctx); err == nil {
				break
			}
			all.down.Store(f, err)
			outage.Wait(ctx, err)
		}
		all.down.Delete(f)
	}
}

// serve stores until ctx, the subscription or the lease ends.
func (f *follower) serve(ctx context.Context, s *subscription, progress func()) error {
	ctx, lose := context.WithCancelCause(ctx)
	var upkeep sync.WaitGroup
	defer func() {
		lose(nil)
		s.end()
		upkeep.Wait()
		f.release(ctx)
	}()
	stream := f.Stream("", func() error { return nil })
	if !f.EveryReplica {
		stream.source, stream.owner = f.key(), f.owner
		upkeep.Go(func() { f.keepLease(ctx, s.asked, lose) })
	}
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case first, open := <-s.messages:
			if !open {
				return errEnded
			}
			wait := patience
			if deadline, ok := first.Context().Deadline(); ok {
				wait = min(wait, time.Until(deadline)/2)
			}
			stream.AwaitRoom(ctx, wait)
			f.settle(ctx, stream, Gather(first, s.messages, remembered))
			progress()
		}
	}
	return context.Cause(ctx)
}

func (f *follower) settle(ctx context.Context, stream *Stream, messages []*message.Message) {
	var batch []Delivery
	var err error
	for _, msg := range messages {
		d := Delivery{Topic: f.topic, Message: msg}
		if f.ByName {
			d.Topic = cmp.Or(msg.Metadata[wire.Name], f.topic)
		}
		if msg.UUID != "" || len(msg.Metadata)+len(msg.Payload) > 0 {
			batch = append(batch, d)
			continue
		}
		// watermill-amqp makes up such a message when it loses its queue.
		err = errors.Join(err, stream.bury(ctx, d, "the subscriber delivered a message with no id, metadata or payload"))
	}
	if err == nil && f.Shared {
		batch, err = stream.wanted(ctx, batch)
	}
	if err == nil {
		err = stream.Store(ctx, batch)
	}
	for _, msg := range messages {
		if err == nil {
			msg.Ack()
		} else {
			msg.Nack()
		}
	}
}

func (f *follower) keepLease(ctx context.Context, asked time.Time, lose context.CancelCauseFunc) {
	keeper := &lease.Keeper[string]{
		Duration: f.Lease,
		Logger:   f.Logger,
		Lost:     func(string) { lose(lease.ErrLost) },
		Renew: func(ctx context.Context, owner []string) (renewed, lost []string, err error) {
			if held, err := f.hold(ctx, renewSQL, f.Lease); !held {
				return nil, owner, err
			}
			return owner, nil, nil
		},
	}
	keeper.Add(f.owner, asked)
	keeper.Run(ctx)
}

// end gives back what the subscriber still offers, so that it can close.
func (s *subscription) end() {
	s.cancel()
	deadline := time.NewTimer(farewell)
	defer deadline.Stop()
	for {
		select {
		case msg, open := <-s.messages:
			if !open {
				return
			}
			msg.Nack()
		case <-deadline.C:
			return
		}
	}
}
