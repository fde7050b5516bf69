package upgradetest

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

const all = "select, insert, update, delete on "

// releasedGrants are those that the last release's manual lists for each transport.
var releasedGrants = map[string][]string{
	transport.SQL: {all + "pgmill.sql_messages, pgmill.sql_services, pgmill.sql_positions, pgmill.sql_dead_letters"},
	transport.PGMQQueue: {
		"usage on schema pgmq", "select on pgmq.meta", all + `pgmq."q_upgrade-shop", pgmq."a_upgrade-shop"`,
	},
	transport.PGMQTopics: {
		"usage on schema pgmq", "select on pgmq.meta", all + `pgmq."q_upgrade-shop", pgmq."a_upgrade-shop"`,
		all + `pgmq."q_upgrade-billing", pgmq."a_upgrade-billing"`,
		"select, insert, delete on pgmq.topic_bindings", "select, insert on pgmq.q_unrouted",
	},
}

func TestStoredMessagesAreListedAndThenAppliedOnce(t *testing.T) {
	t.Parallel()
	names := []string{transport.Local, transport.PGMQQueue, transport.AMQP, transport.SQL}
	// The last release could not run pgmq-topics on a pgmq without topics of its own.
	var hasTopics bool
	require.NoError(t, testenv.Pool(t).QueryRow(t.Context(), `select to_regclass('pgmq.topic_bindings') is not null`).Scan(&hasTopics))
	if hasTopics {
		names = append(names, transport.PGMQTopics)
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testStoredMessages(t, name, hasTopics)
		})
	}
}

func testStoredMessages(t *testing.T, name string, hasTopics bool) {
	d := upgraded(t, name, append(releasedGrants[name], all+"pgmill.outbox, pgmill.outbox_sent, pgmill.inbox")...)
	config := transport.Config{Transport: name}
	onPGMQ, hasBilling := strings.HasPrefix(name, "pgmq"), name != transport.Local && name != transport.PGMQQueue
	if name == transport.AMQP {
		config.AMQP.URL = transport.Secret(releasedBroker(t))
	}
	if onPGMQ { // The changelog's step.
		d.exec(`select pgmq.create('pgmill_subscriptions'), pgmq.create('unrouted')`)
		d.grant(all + "pgmq.a_pgmill_subscriptions, pgmq.q_unrouted")
		if hasTopics {
			d.grant("select, insert, delete on pgmq.topic_bindings")
		}
	}

	// The first are applied without an operator, and the rest are listed.
	first := []string{"done", "parked", "behind-parked", "refused", "running", "unsent"}
	rest := []string{"dead", "delayed"}
	listed := []string{"dead is dead: no such order", "delayed is scheduled", "parked is parked: audit refuses it", "behind-parked is blocked"}
	audited := []string{"done", "dead", "retrying", "behind-retrying", "parked", "behind-parked", "refused", "unrouted", "running", "unsent", "delayed"}
	if name == transport.Local {
		audited = append(audited, "done") // Its repeat could only be put in the outbox.
	} else {
		first = append(first, "waiting", "waiting-json")
	}
	if name == transport.AMQP || name == transport.SQL { // They kept the time of a retry in memory.
		first = append(first, "retrying", "behind-retrying")
	} else {
		rest, listed = append(rest, "retrying", "behind-retrying"), append(listed, "retrying is retrying", "behind-retrying is blocked")
	}
	if onPGMQ {
		rest, listed = append(rest, "delayed-in-queue"), append(listed, "delayed-in-queue is scheduled")
	}
	if hasBilling {
		listed = append(listed, "unrouted is unrouted")
	}

	config.Service = shop
	d.forward(d.consume(config, map[string]string{"book": placed, "mail": placed}))
	d.awaitListed(billing, listed...)
	d.awaitApplied("book", first...)

	d.resume()
	everything := slices.Concat(first, rest)
	d.awaitApplied("book", everything...)
	if hasBilling {
		// All of that went by while only the last release had subscribed this service.
		config.Service = billing
		d.consume(config, map[string]string{"bill": placed, "refund": returned})
		d.resume()
		d.awaitApplied("bill", everything...)
		d.awaitApplied("refund", "unrouted")
	}
	d.awaitListed("")
	d.awaitApplied("book", everything...)
	d.awaitApplied("mail", everything...)
	d.awaitApplied("audit", audited...)
}

// inBackground calls run, and at the end of the test waits for it.
func (d *database) inBackground(run func(context.Context) error) {
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(d, run(d.Context())) })
	d.Cleanup(running.Wait)
}

// consume runs a service that has a handler of each name, on that name's topic.
func (d *database) consume(config transport.Config, topics map[string]string) *transport.Transport {
	logger := testenv.Logger(d)
	config.Forwarder.Destinations = []outboxforwarder.Destination{{
		Name:      "audit",
		Publisher: outboxforwarder.Func(func(_ context.Context, _ string, msg *message.Message) error { return d.apply("audit", msg) }),
	}}
	t, err := transport.Open(d.Context(), d.app, config, logger)
	require.NoError(d, err)
	d.Cleanup(func() { assert.NoError(d, t.Close()) })
	inbox, err := inboxmiddleware.NewInbox(d.app, inboxmiddleware.Config{}, logger)
	require.NoError(d, err)
	d.Cleanup(func() { assert.NoError(d, inbox.Close()) })
	router, err := message.NewRouter(message.RouterConfig{}, logger)
	require.NoError(d, err)
	router.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			if config.Service == shop {
				assert.NotContains(d, []string{"parked", "behind-parked", "refused"}, msg.UUID, "it was acked before the upgrade")
			}
			return next(msg)
		}
	})
	for name, topic := range topics {
		router.AddConsumerHandler(name, topic, t.Subscriber(), func(msg *message.Message) error { return d.apply(name, msg) }).
			AddMiddleware(inbox.Middleware(name))
	}
	d.inBackground(func(ctx context.Context) error { return t.Run(ctx, router) })
	d.eventually(func(c *assert.CollectT) { assert.NoError(c, t.Check(d.Context())) })
	return t
}

func (d *database) forward(t *transport.Transport) {
	forwarder, err := t.NewForwarder()
	require.NoError(d, err)
	d.Cleanup(func() { assert.NoError(d, forwarder.Close()) })
	d.inBackground(forwarder.Run)
}

func TestStoredCommandsAreListedAndThenAppliedOnce(t *testing.T) {
	t.Parallel()
	d := upgraded(t, "intents", all+"pgmill.intents, pgmill.intent_renewals")
	logger := testenv.Logger(t)
	runner, err := intentstore.NewRunner(d.app, intentstore.Config{}, logger)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, runner.Close()) })

	counts, err := runner.Store().Count(t.Context(), intentstore.Filter{})
	require.NoError(t, err)
	assert.Equal(t, map[intentstore.State]int{
		intentstore.Pending: 2, intentstore.Queued: 3, intentstore.HandedOver: 1, intentstore.Running: 1, intentstore.Retrying: 1, intentstore.Kept: 1,
	}, counts.ByState)

	router, err := message.NewRouter(message.RouterConfig{}, logger)
	require.NoError(t, err)
	router.AddConsumerHandler("ship", "ship", runner, runner.Handler(func(msg *message.Message) error { return d.apply("ship", msg) })).
		AddMiddleware(runner.CommandMiddleware) //nolint:staticcheck // The last release's manual shows it.
	d.inBackground(router.Run)

	first := []string{"done", "pending", "behind-pending", "heavy", "handed-over", "running", "behind-running"}
	d.awaitListed("", "kept is kept: no such order", "retrying is retrying", "behind-retrying is blocked")
	d.awaitApplied("ship", first...)

	d.resume()
	d.awaitListed("")
	d.awaitApplied("ship", append(first, "kept", "retrying", "behind-retrying")...)
}
