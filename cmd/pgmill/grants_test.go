package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/broadcast"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

// restricted is a role that has only what the doctor prescribes for one job.
type restricted struct {
	owner operator
	pool  *pgxpool.Pool
	log   *testenv.Recorder
}

// newRole returns a role without any grant, and an operator who has that role.
func (o operator) newRole() (string, operator) {
	role := "app_" + strings.ToLower(rand.Text())
	o.sql(`create role ` + role)
	o.t.Cleanup(func() {
		_, err := o.pool.Exec(context.Background(), `drop owned by `+role+`; drop role `+role)
		assert.NoError(o.t, err)
	})
	as := o
	as.url += cmp.Or(when(strings.Contains(o.url, "?"), "&"), "?") + "role=" + role
	return role, as
}

func restrictTo(t *testing.T, job string) restricted {
	o := migrated(t)
	o.sql(`select pgmq.create('shop')`)
	role, as := o.newRole()
	warned := func() (fix []string) {
		for _, f := range decoded[map[string][]finding](o, "doctor --role", role)["findings"] {
			if f.Detail == role+" lacks grants to "+job {
				fix = f.Fix
			}
		}
		return fix
	}
	grants := warned()
	require.NotEmpty(t, grants)
	o.sql(strings.Join(grants, "\n"))
	assert.Empty(t, warned())
	return restricted{o, testenv.Connect(t, as.url), testenv.Logger(t)}
}

func (r restricted) await(from string, n int) {
	testenv.Eventually(r.owner.t, from, func() bool { return r.owner.count(from) == n })
}

// run runs a router or a forwarder until the test ends.
func (r restricted) run(run func(context.Context) error) {
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(r.owner.t, run(r.owner.t.Context())) })
	r.owner.t.Cleanup(running.Wait)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const brief = 100 * time.Millisecond

var errBad = pgmill.Permanent(errors.New("bad"))

// slowOrBad outlasts a brief lease, so that it is renewed, and fails the message "bad".
func slowOrBad(msg *message.Message) error {
	if msg.UUID == "bad" {
		return errBad
	}
	time.Sleep(5 * brief)
	return nil
}

func goodAndBad() []*message.Message {
	return []*message.Message{message.NewMessage("good", []byte(`{}`)), message.NewMessage("bad", []byte(`{}`))}
}

var jobs = map[string]func(t *testing.T, r restricted){
	"write to the outbox": func(t *testing.T, r restricted) {
		outbox := must(outboxforwarder.NewPublisher(r.pool, outboxforwarder.PublisherConfig{}, nil))
		require.NoError(t, pgmill.InTx(t.Context(), r.pool, func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `select pgmill.publish('t', '{}')`)
			return errors.Join(err, outbox.Publish("t", message.NewMessageWithContext(ctx, "", nil)))
		}))
		_, err := r.pool.Exec(t.Context(), `delete from pgmill.outbox`)
		assert.ErrorContains(t, err, "permission denied")
	},
	"forward": func(_ *testing.T, r restricted) {
		r.owner.sql(`select pgmill.publish('t', '{}', jsonb_build_object('messageId', id)) from unnest(array['good', 'bad']) as id`)
		to := outboxforwarder.Func(func(_ context.Context, _ string, msg *message.Message) error { return slowOrBad(msg) })
		config := outboxforwarder.Config{Destinations: []outboxforwarder.Destination{{Publisher: to}}, Retention: brief, Lease: 10 * brief}
		r.run(must(outboxforwarder.NewForwarder(r.pool, config, r.log)).Run)
		r.await(`pgmill.outbox where not coalesce(progress @? '$.*.parked', false)`, 0)
		r.await(`pgmill.outbox_sent`, 0)
	},
	"use the inbox": func(t *testing.T, r restricted) {
		inbox := must(inboxmiddleware.NewInbox(r.pool, inboxmiddleware.Config{Retention: brief}, r.log))
		defer inbox.Close()
		must(inbox.Middleware("c")(func(*message.Message) ([]*message.Message, error) { return nil, nil })(goodAndBad()[0]))
		r.await(`pgmill.inbox`, 0)
	},
	"run intents": func(t *testing.T, r restricted) {
		runner := must(intentstore.NewRunner(r.pool, intentstore.Config{Grace: 10 * brief}, r.log))
		t.Cleanup(func() { assert.NoError(t, runner.Close()) })
		router := must(message.NewRouter(message.RouterConfig{}, nil))
		router.AddConsumerHandler("h", "t", runner, runner.Handler(slowOrBad))
		r.run(router.Run)
		require.NoError(t, runner.Publish("t", goodAndBad()...))
		r.await(`pgmill.intents where kept_at is null`, 0)
	},
	"use the sql transport": func(t *testing.T, r restricted) {
		tr := r.consume(transport.Config{Transport: transport.SQL, SQL: transport.SQLConfig{Retention: brief}})
		require.NoError(t, tr.Publisher().Publish("t", goodAndBad()...))
		r.await(`pgmill.queue_archive`, 1)
		r.await(`pgmill.sql_messages`, 0)
	},
	"use another transport": func(t *testing.T, r restricted) {
		require.NoError(t, r.consume(transport.Config{Transport: transport.Local}).Publisher().Publish("t", goodAndBad()...))
		r.await(`pgmill.queue`, 0)
		r.await(`pgmill.queue_archive`, 1)
	},
	"broadcast": func(t *testing.T, r restricted) {
		b := must(broadcast.New(r.pool, broadcast.Config{}, r.log))
		defer b.Close()
		messages := must(b.Subscribe(t.Context(), "t"))
		require.NoError(t, b.Publish("t", goodAndBad()[0]))
		assert.Equal(t, "good", transporttest.Receive(t, messages).UUID)
	},
	"publish to pgmq": func(t *testing.T, r restricted) {
		for _, config := range []pgmqpubsub.PublisherConfig{{Queue: "shop"}, {Topics: true}} {
			publisher := must(pgmqpubsub.NewPublisher(r.pool, config, r.log))
			require.NoError(t, errors.Join(publisher.Publish("shop", goodAndBad()...), publisher.Close()))
		}
		assert.Equal(t, 4, r.owner.count(`pgmq.q_shop`)+r.owner.count(`pgmq.q_unrouted`))
	},
	"consume from pgmq": func(t *testing.T, r restricted) {
		config := transport.Config{PGMQ: transport.PGMQConfig{Subscriber: pgmqpubsub.SubscriberConfig{Lease: 10 * brief, ArchiveRetention: brief}}}
		r.consume(config)
		r.owner.sql(`select pgmq.send('shop', '{}'::jsonb, jsonb_build_object('messageId', id, 'name', 't')) from unnest(array['good', 'bad']) as id`)
		r.await(`pgmq.q_shop`, 0)
		r.await(`pgmq.a_shop`, 1)
	},
}

func (r restricted) consume(config transport.Config) *transport.Transport {
	t := r.owner.t
	config.Service = "shop"
	tr := must(transport.Open(t.Context(), r.pool, config, r.log))
	t.Cleanup(func() { assert.NoError(t, tr.Close()) })
	router := must(message.NewRouter(message.RouterConfig{}, nil))
	router.AddConsumerHandler("h", "t", tr.Subscriber(), slowOrBad)
	r.run(func(ctx context.Context) error { return tr.Run(ctx, router) })
	select {
	case <-tr.Running():
	case <-time.After(time.Minute):
		t.Fatal("the transport did not start")
	}
	return tr
}

func TestGrantsThatTheDoctorPrescribesAreEnough(t *testing.T) {
	t.Parallel()
	for _, n := range needs {
		require.Contains(t, jobs, n.job)
	}
	o := migrated(t)
	covered := strings.Join(each(needs, func(n need) string { return when(n.schema == ownSchema, n.tables) }), "|")
	assert.Zero(t, o.count(`pg_tables where schemaname = 'pgmill' and tablename !~ '^(`+covered+`)$'`), "some table is part of no job")
	for job, do := range jobs {
		t.Run(job, func(t *testing.T) {
			t.Parallel()
			r := restrictTo(t, job)
			do(t, r)
			assert.NotContains(t, strings.Join(r.log.Errors(), "\n"), "42501")
		})
	}
}
