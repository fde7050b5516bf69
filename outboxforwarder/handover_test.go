package outboxforwarder_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// The child forwards into pgmq, or else prints each id and hangs.
func init() {
	testenv.RegisterChild("forwarder", func(args []string) error {
		pool, err := pgxpool.New(context.Background(), args[0])
		if err != nil {
			return err
		}
		var p message.Publisher = outboxforwarder.Func(func(ctx context.Context, _ string, msg *message.Message) error {
			fmt.Println("sending", msg.UUID)
			<-ctx.Done()
			return ctx.Err()
		})
		var timeout time.Duration
		if args[1] == "pgmq" {
			timeout = 2 * time.Second
			if p, err = pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{Queue: "shop"}, nil); err != nil {
				return err
			}
		}
		c := to(p)
		c.Lease, c.BatchSize, c.PublishTimeout = 500*time.Millisecond, 20, timeout
		f, err := outboxforwarder.NewForwarder(pool, c, nil)
		if err != nil {
			return err
		}
		fmt.Println("ready")
		return f.Run(context.Background())
	})
}

func TestAKeyStaysInOrderAcrossACrash(t *testing.T) {
	o := newOutbox(t)
	o.write(keyed("a", "A"))
	child := testenv.StartChild(t, "forwarder", o.url(), "hang")
	child.WaitLine("sending A")
	child.Kill()

	b := &broker{}
	o.write(keyed("a", "B"))
	o.run(to(b))
	assert.Equal(t, []string{"A", "B"}, idsOf(b.await(t, 2)))
}

func TestForwardersKilledAtRandomHandOverExactlyOnceAndInOrder(t *testing.T) {
	o := newOutbox(t)
	random := rand.New(rand.NewPCG(1, 2))
	start := func() *testenv.Child {
		child := testenv.StartChild(t, "forwarder", o.url(), "pgmq")
		child.WaitLine("ready")
		return child
	}
	children := []*testenv.Child{start(), start(), start()}
	const rounds, each = 10, 600
	msgs := series(rounds*each, 40)
	for round := range rounds {
		o.write(msgs[round*each : (round+1)*each]...)
		// The kill comes once the outbox has begun to drain.
		left := int64(each/2 + random.IntN(each/2))
		testenv.Eventually(t, "progress", func() bool { return o.stats().Pending < left })
		victim := random.IntN(len(children))
		children[victim].Kill()
		children[victim] = start()
	}
	o.settles(0, 0)
	require.Equal(t, byKey(msgs), byKey(queued(t, o.pool)))
}

func TestAForwarderThatFreezesAndThawsHandsNothingOverTwice(t *testing.T) {
	o := newOutbox(t)
	msgs := series(3000, 40)
	o.write(msgs...)
	frozen := testenv.StartChild(t, "forwarder", o.url(), "pgmq")
	testenv.Eventually(t, "progress", func() bool { return o.stats().Pending < int64(len(msgs)) })
	frozen.Pause()
	other := o.run(to(queue(t, o.pool)))
	o.settles(0, 0)
	require.NoError(t, other.Close())

	frozen.Resume()
	last := keyed("k0", "last")
	o.write(last)
	o.settles(0, 0)
	require.Equal(t, byKey(append(msgs, last)), byKey(queued(t, o.pool)))
}

func proxied(t *testing.T, url string) (*testenv.Proxy, *pgxpool.Pool) {
	proxy, err := testenv.StartProxy(url)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, proxy.Close()) })
	return proxy, testenv.Connect(t, proxy.URL())
}

func TestAConnectionCutAtCommitHandsOverExactlyOnce(t *testing.T) {
	o := newOutbox(t)
	proxy, pool := proxied(t, o.url())
	// The publisher's pool is another than the forwarder's, on the same database.
	outboxIn(t, pool, "").run(to(queue(t, o.pool)))
	msgs := series(200, 4)
	o.write(msgs[:40]...)
	o.settles(0, 0)
	for next := 40; next < len(msgs); next += 40 {
		cut := proxy.CutAtCommit()
		o.write(msgs[next : next+40]...)
		receive(t, cut)
		o.settles(0, 0)
	}
	require.Equal(t, byKey(msgs), byKey(queued(t, o.pool)))
}

func TestTheForwarderOutlastsItsDatabase(t *testing.T) {
	o := newOutbox(t)
	proxy, pool := proxied(t, o.url())
	remote, msgs := outboxIn(t, pool, ""), series(100, 4)
	c := to(queue(t, pool))
	c.Lease = time.Second
	remote.run(c)
	o.write(msgs[:50]...)
	proxy.Cut()
	o.write(msgs[50:]...)
	testenv.Eventually(t, "the outage to be logged", func() bool { return len(remote.log.Errors()) > 0 })
	proxy.Resume()
	o.settles(0, 0)
	require.Equal(t, byKey(msgs), byKey(queued(t, o.pool)))
}

func TestAMessageThatPostgresRefusesIsParkedAndTheRestHandedOverOnce(t *testing.T) {
	o := newOutbox(t)
	o.exec(`select pgmq.create('shop'); alter table pgmq.q_shop add check (headers->>'messageId' <> 'm0060')`)
	o.write(series(100, 100)...)
	o.run(to(queue(t, o.pool)))
	o.settles(0, 1)
	assert.Len(t, queued(t, o.pool), 99)
	assert.Contains(t, o.parked()[0].Error, "check constraint")
}

func TestPgmqInAnotherDatabaseIsARemoteDestination(t *testing.T) {
	o := newOutbox(t)
	other, msgs := testenv.Pool(t), series(100, 4)
	o.run(to(queue(t, other)))
	o.write(msgs...)
	o.settles(0, 0)
	require.Equal(t, byKey(msgs), byKey(queued(t, other)))
}

func TestEverythingWorksInEachQueryModeAndBehindPgBouncer(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		mode   pgx.QueryExecMode
		pooled bool
	}{
		{pgx.QueryExecModeCacheDescribe, false}, {pgx.QueryExecModeDescribeExec, false},
		{pgx.QueryExecModeExec, true}, {pgx.QueryExecModeSimpleProtocol, true},
	} {
		t.Run(c.mode.String(), func(t *testing.T) {
			t.Parallel()
			url := testenv.URL(t)
			if c.pooled {
				bouncer, err := testenv.StartPgBouncer(t.Context(), url)
				require.NoError(t, err)
				t.Cleanup(func() { require.NoError(t, bouncer.Close()) })
				url = bouncer.URL()
			}
			o := outboxIn(t, testenv.Connect(t, url, func(p *pgxpool.Config) { p.ConnConfig.DefaultQueryExecMode = c.mode }), "")
			exerciseEveryStatement(t, o)
		})
	}
}

func exerciseEveryStatement(t *testing.T, o *outbox) {
	msgs, b := series(30, 30), &broker{refuse: refusing(errRefused, "m0005")}
	for i, payload := range awkwardPayloads {
		msgs[i].Payload = payload
	}
	o.write(msgs[0])
	o.write(msgs[1:]...)
	c := to(b, destination{Name: "queue", Publisher: queue(t, o.pool)})
	c.Retention = time.Hour
	o.run(c)
	o.settles(0, 1)
	assert.ElementsMatch(t, idsOf(msgs), idsOf(queued(t, o.pool)))
	sent, err := o.admin.Sent(t.Context(), filter{Since: time.Unix(1, 0)})
	require.NoError(t, err)
	for i, payload := range awkwardPayloads {
		assert.Equal(t, payload, []byte(sent[i].Message.Payload))
	}
	one := func(n int64, err error) {
		t.Helper()
		require.NoError(t, err)
		require.EqualValues(t, 1, n)
	}
	one(o.admin.Discard(t.Context(), filter{IDs: []int64{o.parked()[0].ID}}))
	one(o.admin.Resend(t.Context(), filter{MessageID: "m0001"}))
	b.await(t, 30)
}

func TestACommitWakesOtherProcessesWithoutNotifyingInTheTransaction(t *testing.T) {
	o := newOutbox(t)
	listener, err := pgx.Connect(t.Context(), o.url())
	require.NoError(t, err)
	defer listener.Close(t.Context())
	_, err = listener.Exec(t.Context(), `listen pgmill`)
	require.NoError(t, err)

	require.NoError(t, o.begin(keyed("a", "polled")).Commit(t.Context()))
	o.exec(`select pgmill.publish('a', '1')`)
	o.exec(`notify pgmill, 'nothing so far'`)
	require.NoError(t, pgmill.InTx(t.Context(), o.pool, func(ctx context.Context, _ pgx.Tx) error {
		return publishUnder(ctx, o.publisher, topic, keyed("a", "woken"))
	}))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, want := range []string{"nothing so far", `"pgmill".outbox`} {
		got, err := listener.WaitForNotification(ctx)
		require.NoError(t, err)
		assert.Equal(t, want, got.Payload)
	}
}
