package transport_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

// onBothQueues runs test on a pgmq queue and on the plain table.
func onBothQueues(t *testing.T, test func(*testing.T, *tt.World)) {
	onTransports(t, []string{transport.PGMQQueue, transport.SQL}, func(t *testing.T, w scene) { test(t, w.World) })
}

func TestDeployThatSwapsAHandlerRunsEachOnceWithoutAnInbox(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		w.Tune = func(c *transport.Config) { c.Consumer.MaxDeliveries = 1 }
		start := func(names ...string) *tt.Replica {
			r := w.Open(w.Service)
			for _, name := range names {
				r.Router.AddConsumerHandler(name, w.Topic, r.Subscriber(), func(msg *message.Message) error {
					_, err := w.Pool.Exec(msg.Context(), `insert into effects (consumer, id) values ($1, $2)`, name, msg.UUID)
					return err
				})
			}
			return r.Start()
		}
		old := start("kept", "removed")
		start("kept", "added")
		series := tt.Series(4, 0, 60)
		w.Commit(w.Topic, series[:30]...)
		w.AwaitSeries("added", series[:30])
		w.AwaitSeries("removed", series[:30])

		// While the old replica restarts, the new one leaves it its share.
		old.Stop()
		w.Commit(w.Topic, series[30:]...)
		w.Await(`select count(*) = 4 from ` + w.Queue() + ` where headers->>'pgmill-awaits' = 'removed'`)
		assert.Len(t, w.Effects("added"), 34, "the keys are held")
		start("kept", "removed")
		for _, name := range []string{"kept", "added", "removed"} {
			w.AwaitSeries(name, series)
		}
	})
}

func TestHandlerThatIsGoneStopsHoldingMessages(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		w.Tune = func(c *transport.Config) { c.Consumer.RetireAfter = 2 * time.Second }
		r := w.Applying("kept", w.Topic).Start()
		newer := w.Applying("kept", w.Topic, "rolled back", w.Topic).Consume()
		w.Exec(`insert into pgmill.pauses (kind, name) values ('queue', $1)`, w.Service)
		require.NoError(t, r.Publisher().Publish(w.Topic, tt.Event("1", "k"), tt.Event("2", "k")))
		w.Await(`select count(*) = 2 from ` + w.Queue())
		newer.Stop()
		assert.Empty(t, w.Effects("kept"), "the queue is paused")
		w.Exec(`delete from pgmill.pauses`)

		for _, letter := range tt.AwaitEntries(t, r.DeadLetters(), 2) {
			assert.Contains(t, letter.Reason, `no replica runs handler "rolled back"`)
			assert.Zero(t, letter.Attempts)
		}
		w.Commit(w.Topic, tt.Event("3", "k"))
		w.AwaitEffects("kept", "1", "2", "3")
		w.Await(`select count(*) = 0 from ` + w.Queue())

		resend := func() {
			n, err := r.DeadLetters().Resend(t.Context(), transport.Selection{All: true})
			require.NoError(t, err)
			require.Equal(t, 2, n)
			w.Await(`select count(*) = 0 from ` + w.Queue())
		}
		resend() // Too early, so they are dead letters again.
		w.Applying("kept", w.Topic, "rolled back", w.Topic).Consume()
		resend()
		w.AwaitEffects("rolled back", "1", "2")
	})
}

func TestNothingWaitsForARetiredHandler(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		w.Applying("kept", w.Topic, "removed", w.Topic, "dropped", w.Other).Consume().Stop()
		w.Tune = func(c *transport.Config) {
			c.Consumer.RetireAfter, c.Consumer.Retired = time.Hour, []string{"removed", "dropped"}
		}
		r := w.Applying("kept", w.Topic).Start()
		w.Commit(w.Other, tt.Event("unwanted", "k"))
		w.Commit(w.Topic, tt.Event("1", "k"), tt.Event("2", "k"))
		w.AwaitEffects("kept", "1", "2")
		tt.AwaitEntries(t, r.DeadLetters(), 0)
	})
}

func TestSecondHandlerGetsEveryMessageHoweverItIsAdded(t *testing.T) {
	t.Parallel()
	for name, add := range map[string]func(t *testing.T, w *tt.World, r *tt.Replica, consumers ...string){
		"without names": func(t *testing.T, w *tt.World, r *tt.Replica, consumers ...string) {
			for _, name := range consumers {
				r.On(w.Topic, tt.Apply(name), w.Inbox.Middleware(name))
			}
			var running sync.WaitGroup
			running.Go(func() { assert.NoError(t, r.Router.Run(t.Context())) })
			t.Cleanup(running.Wait)
			tt.Receive(t, r.Router.Running())
			require.NoError(t, r.Transport.Start(t.Context()))
		},
		"behind a decorator that filters": func(_ *testing.T, w *tt.World, r *tt.Replica, consumers ...string) {
			r.Router.AddSubscriberDecorators(func(s message.Subscriber) (message.Subscriber, error) { return keyedOnly{s}, nil })
			for _, name := range consumers {
				r.On(w.Topic, tt.Apply(name), w.Inbox.Middleware(name))
			}
			r.Consume()
		},
		"in a receiver": func(t *testing.T, w *tt.World, r *tt.Replica, consumers ...string) {
			receiver, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
			require.NoError(t, err)
			var handlers []inboxmiddleware.Handler
			for _, name := range consumers {
				handlers = append(handlers, inboxmiddleware.On(name, onPlaced(name)))
			}
			require.NoError(t, receiver.Register(w.Inbox, envelopemarshal.MustNew(envelopemarshal.Contract[placed](w.Topic, 1)), handlers...))
			require.NoError(t, r.Receive(r.Router, receiver))
			r.Consume()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := tt.NewWorld(t, subject(transport.Local))
			add(t, w, w.Open(w.Service).Forward(), "first")
			add(t, w, w.Open(w.Service), "first", "second")
			series := tt.Series(10, 0, 100)
			for _, msg := range series {
				msg.Payload = fmt.Appendf(nil, `{"Step": %q}`, msg.UUID)
				msg.Metadata.Set("name", w.Topic)
				msg.Metadata.Set("occurredAt", time.Now().Format(time.RFC3339))
			}
			w.Commit(w.Topic, series...)
			w.AwaitSeries("first", series)
			w.AwaitSeries("second", series)
		})
	}
}

// keyedOnly acks the messages without a key itself.
type keyedOnly struct{ message.Subscriber }

func (k keyedOnly) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	in, err := k.Subscriber.Subscribe(ctx, topic)
	if err != nil {
		return nil, err
	}
	out := make(chan *message.Message)
	go func() {
		defer close(out)
		for msg := range in {
			if msg.Metadata["aggregateId"] == "" {
				msg.Ack()
			} else {
				out <- msg
			}
		}
	}()
	return out, nil
}

// Each step starts or stops a replica with some of the handlers and destinations,
// and publishes. Whatever any replica has run by then is owed that message.
func TestRandomDeploysLoseNothing(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		random := rand.New(rand.NewPCG(7, 7))
		topics := map[string]string{"a": w.Topic, "b": w.Topic, "c": w.Topic, "d": w.Other, "e": w.Other}
		everything := []string{"a", "b", "c", "d", "e", "x", "y"} // The last two are destinations.
		owed := map[string][]string{}
		start := func(parts []string) *tt.Replica {
			var handlers []string
			var destinations []outboxforwarder.Destination
			for _, name := range parts {
				if owed[name] == nil {
					owed[name] = []string{}
				}
				if topic, ok := topics[name]; ok {
					handlers = append(handlers, name, topic)
					continue
				}
				destinations = append(destinations, outboxforwarder.Destination{Name: name, Publisher: outboxforwarder.Func(
					func(ctx context.Context, _ string, msg *message.Message) error {
						_, err := w.Pool.Exec(ctx, `insert into effects (consumer, id) values ($1, $2)`, name, msg.UUID)
						return err
					})})
			}
			w.Tune = func(c *transport.Config) {
				c.Consumer.MaxDeliveries, c.Consumer.RetireAfter, c.Forwarder.Destinations = 1, time.Hour, destinations
			}
			return w.Applying(handlers...).Start()
		}

		var running []*tt.Replica
		for step := range 24 {
			if i := random.IntN(4); i < len(running) && len(running) > 1 {
				running[i].Stop()
				running = slices.Delete(running, i, i+1)
			} else {
				// Later releases know of more.
				known := slices.DeleteFunc(slices.Clone(everything), func(string) bool { return random.IntN(30) > 6+step/2 })
				running = append(running, start(known))
			}
			topic, series := []string{w.Topic, w.Other}[random.IntN(2)], tt.Series(3, step*6, (step+1)*6)
			w.Commit(topic, series...)
			for name := range owed {
				if cmp.Or(topics[name], topic) == topic {
					owed[name] = append(owed[name], message.Messages(series).IDs()...)
				}
			}
		}

		last := start(everything)
		for name, ids := range owed {
			require.NotEmpty(t, ids, "the seed never ran %s", name)
			w.Await(`select array(select id from effects where consumer = $1) @> $2`, name, ids)
			got := slices.DeleteFunc(w.Effects(name), func(id string) bool { return !slices.Contains(ids, id) })
			assert.Equal(t, tt.ByKey(ids), tt.ByKey(got), name)
		}
		tt.AwaitEntries(t, last.DeadLetters(), 0)
	})
}
