package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

// deploy runs the operator's service, with its forwarder and one handler, until stop is called.
func (o operator) deploy(topic string, handle message.NoPublishHandlerFunc) (stop func()) {
	t := o.t
	config, err := transport.Load(o.flags[1])
	require.NoError(t, err)
	tr, err := transport.Open(t.Context(), o.pool, config, testenv.Logger(t))
	require.NoError(t, err)
	inbox, err := inboxmiddleware.NewInbox(o.pool, config.Inbox, nil)
	require.NoError(t, err)
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	require.NoError(t, err)
	router.AddConsumerHandler("book", topic, tr.Subscriber(), handle).AddMiddleware(inbox.Middleware("shipping.book"))
	forwarder, err := tr.NewForwarder()
	require.NoError(t, err)

	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		assert.NoError(t, errors.Join(forwarder.Close(), tr.Close(), inbox.Close()))
	})
	t.Cleanup(stop)
	running.Go(func() {
		defer cancel()
		assert.NoError(t, tr.Run(ctx, router))
	})
	select {
	case <-tr.Running():
	case <-ctx.Done():
		t.FailNow()
	}
	running.Go(func() { assert.NoError(t, forwarder.Run(ctx)) })
	return stop
}

func cleanUpBroker(t *testing.T, url, service, topic string) {
	t.Cleanup(func() {
		conn, err := amqp.Dial(url)
		require.NoError(t, err)
		defer conn.Close()
		ch, err := conn.Channel()
		require.NoError(t, err)
		_, err = ch.QueueDelete(service, false, false, false)
		assert.NoError(t, err)
		assert.NoError(t, errors.Join(ch.ExchangeDelete(topic+".all", false, false), ch.ExchangeDelete(topic+".v1", false, false)))
	})
}

func TestDeadLetterIsFoundRetriedAfterAFixAndAppliedOnce(t *testing.T) {
	t.Parallel()
	for _, name := range transport.Names() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			service := "shipping-" + strings.ToLower(rand.Text()[:10])
			topic, database := service+".order-placed", testenv.BareURL
			config := fmt.Sprintf("service: %s\ntransport: %s\nconsumer: {maxDeliveries: 2, retryDelay: 10ms}\n", service, name)
			switch name {
			case transport.AMQP:
				config += "amqp: {url: '" + testenv.AMQPURL(t) + "'}"
				cleanUpBroker(t, testenv.AMQPURL(t), service, topic)
			case transport.PGMQQueue, transport.PGMQTopics:
				database = testenv.URL
			}
			o := operate(t, database(t)).withConfig(config)
			o.ok("migrate")
			o.sql(`create table shipments (message_id text)`)
			book := func(msg *message.Message) error {
				_, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), `insert into shipments values ($1)`, msg.UUID)
				return err
			}
			publish := func(id string) {
				o.sql(`select pgmill.publish($1, '{"order": 7}', jsonb_build_object('messageId', $2::text, 'aggregateId', '7'))`, topic, id)
			}

			stopBroken := o.deploy(topic, func(msg *message.Message) error { return errors.Join(book(msg), errors.New("no carrier for Iceland")) })
			publish("order-7")
			testenv.Eventually(t, "a dead letter", func() bool { return len(o.list("dead")) == 1 })
			stopBroken()

			dead := o.list("dead", "--reason", "Iceland")
			require.Len(t, dead, 1)
			assert.Equal(t, []any{"order-7", topic, 2}, []any{dead[0].MessageID, dead[0].Topic, dead[0].Attempts})
			assert.JSONEq(t, `{"order": 7}`, string(dead[0].Payload))
			assert.Contains(t, o.ok("dead show order-7"), "no carrier for Iceland")
			assert.Contains(t, o.ok("trace order-7"), "no carrier for Iceland")
			s := decoded[status](o, "status")
			assert.EqualValues(t, 1, s.DeadLetters)
			assert.Contains(t, o.ok("failures"), "no carrier for Iceland")
			assert.Zero(t, o.count("shipments"))

			o.ok("pause", service)
			o.deploy(topic, book)
			assert.Equal(t, "Retried 1 dead letter.\n", o.ok("dead retry", dead[0].Ref))
			o.expect(exitFailed, "dead retry", dead[0].Ref)
			publish("order-7") // A repeat, which the inbox must drop.
			publish("last")
			testenv.Eventually(t, "all three in the queue", func() bool {
				return len(decoded[listResult](o, "list --key 7 --queue", service).Entries) == 3
			})
			assert.Contains(t, o.ok("status"), "was paused by")
			assert.Regexp(t, service+` +`+name+` +\S+ \(paused\) +1 +default +`+topic+` +book`, o.ok("services"))
			assert.Zero(t, o.count("shipments"))
			o.ok("resume", service)
			testenv.Eventually(t, "the key's last message", func() bool { return o.count(`shipments where message_id = 'last'`) == 1 })

			assert.Equal(t, 1, o.count(`shipments where message_id = 'order-7'`))
			assert.Empty(t, o.list("dead"))
			assert.Regexp(t, `inbox +pgmill/shipping.book +applied`, o.ok("trace order-7"))
		})
	}
}
