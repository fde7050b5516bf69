package feed_test

import (
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

const endSessions = `select count(pg_terminate_backend(pid)) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()`

func oneConn(c *pgxpool.Config) { c.MaxConns = 1 }

func unprepared(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec }

// asNewRole connects as a role with the given options, which may use the tables of pgmq.
func asNewRole(t *testing.T, url, options string) *pgxpool.Pool {
	t.Helper()
	owner, role := testenv.Connect(t, url), "pgmill_test_"+strings.ToLower(rand.Text()[:16])
	exec(t, owner, `create role `+role+` login password '`+role+`' `+options+`;
		grant usage on schema pgmq to `+role+`; grant all on all tables in schema pgmq to `+role)
	t.Cleanup(func() {
		_, err := owner.Exec(context.Background(), `drop owned by `+role+`; drop role `+role)
		assert.NoError(t, err)
	})
	return testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.User, c.ConnConfig.Password = role, role })
}

// routes are the ways to a database, each as a function from its URL to another.
var routes = map[string]func(context.Context, string) (*testenv.PgBouncer, error){
	"direct": nil, "transaction pooler": testenv.StartPgBouncer, "session pooler": testenv.StartSessionPgBouncer,
}

func connectBy(t *testing.T, route, url string) *pgxpool.Pool {
	t.Helper()
	if routes[route] == nil {
		return testenv.Connect(t, url)
	}
	pooler, err := routes[route](t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pooler.Close()) })
	return testenv.Connect(t, pooler.URL(), unprepared)
}

func TestReadOnlySessionsAreReplaced(t *testing.T) {
	t.Parallel()
	for route := range routes {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			url := testenv.URL(t)
			operator, pool := testenv.Connect(t, url, oneConn), connectBy(t, route, url)
			alter := `alter database ` + scalar[string](t, operator, `select current_database()`)
			r := read(t, pool, "orders")
			send(t, operator, "orders", "before", "")
			awaitLeft(t, operator, 0)

			exec(t, operator, alter+` set default_transaction_read_only = on`)
			exec(t, operator, endSessions)
			await(t, pool, `current_setting('transaction_read_only')::bool`)
			send(t, operator, "orders", "during", "")
			side := sidepool.Open(pool)
			defer side.Close()
			testenv.Eventually(t, "the side pool is read-only", func() bool {
				return side.Send(t.Context(), sidepool.NewBatch()) == nil && side.Trouble(t.Context(), time.Now()) != nil
			})
			exec(t, operator, alter+` reset default_transaction_read_only`)

			awaitLeft(t, operator, 0)
			assert.NotEmpty(t, r.log.Errors())
			testenv.Eventually(t, "the user's pool can write", func() bool {
				_, err := pool.Exec(t.Context(), `delete from pgmq.q_orders`)
				// A pooler may keep a read-only session that nobody has met yet.
				if route != "direct" {
					err = sidepool.Heal(pool, err)
				}
				return err == nil
			})
		})
	}
}

func TestHealReplacesTheReadOnlySessionsOfTheUsersPool(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t, oneConn)
	exec(t, pool, `set default_transaction_read_only = on`)
	_, err := pool.Exec(t.Context(), `create table t ()`)
	require.ErrorContains(t, sidepool.Heal(pool, err), "read-only")
	exec(t, pool, `create table t ()`)
}

func TestAtTheConnectionLimitTheUsersIdleConnectionsAreUsed(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	owner := testenv.Connect(t, url)
	exec(t, owner, `select pgmq.create('orders')`)
	pool := asNewRole(t, url, "connection limit 2")
	first, second := hold(t, pool, `select`), hold(t, pool, `select`)
	first()
	second()

	read(t, pool, "orders")
	for range 2 {
		sendMany(t, owner, 20)
		awaitLeft(t, owner, 0)
	}
	assert.EqualValues(t, 2, pool.Stat().TotalConns())
}

func TestAtTheConnectionLimitStatementsShareTheSidePoolsOneConnection(t *testing.T) {
	t.Parallel()
	side := sidepool.Open(asNewRole(t, testenv.URL(t), "connection limit 1"))
	defer side.Close()
	require.NoError(t, side.Send(t.Context(), sidepool.NewBatch()))
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			_, err := side.Exec(t.Context(), `select pg_sleep(0.02)`)
			assert.NoError(t, err)
		})
	}
	callers.Wait()
}

func TestListenIsUsedWhereverTheSessionIsNotShared(t *testing.T) {
	t.Parallel()
	for route := range routes {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			pool := connectBy(t, route, testenv.URL(t))
			side := sidepool.Open(pool)
			defer side.Close()
			conn, hangUp, err := side.Dedicated(t.Context())
			require.NoError(t, err)
			defer hangUp()
			if route == "transaction pooler" {
				assert.False(t, side.CanListen(t.Context(), conn))
				assert.Zero(t, scalar[int](t, pool, `select count(*) from pg_listening_channels()`))
			} else {
				assert.True(t, side.CanListen(t.Context(), conn))
			}
		})
	}
}

func TestPoolFromNew2(t *testing.T) {
	t.Parallel()
	pool, err := pgxpool.New2(t.Context(), testenv.URL(t)+"&pool_min_conns=1", pgxpool.Options{MaxConns: 2})
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	r := read(t, pool, "orders")
	pub, err := pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{}, nil)
	require.NoError(t, err)
	require.NoError(t, pub.Publish("orders", message.NewMessage("id", nil)))
	require.NoError(t, pub.Close())
	r.await("id")

	another, err := sidepool.Like(pool, 7)
	require.NoError(t, err)
	defer another.Close()
	assert.EqualValues(t, 7, another.Config().MaxConns)
	assert.NoError(t, another.Ping(t.Context()))
}

func TestTroubleRemembersSessionsThatWereEnded(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	operator, pool := testenv.Connect(t, url, oneConn), testenv.Connect(t, url)
	side := sidepool.Open(pool)
	defer side.Close()
	read(t, pool, "orders")
	await(t, operator, `exists (select from pg_stat_activity where datname = current_database() and query like 'select%array_to_string%' and pid <> pg_backend_pid())`)
	began := time.Now()
	require.NoError(t, side.Trouble(t.Context(), began))

	exec(t, operator, endSessions)
	testenv.Eventually(t, "the trouble is over", func() bool {
		return side.FailedSince(began) && side.Trouble(t.Context(), time.Now()) == nil
	})
	assert.Error(t, side.Trouble(t.Context(), began))
}

func TestTroubleSeesARestartAndAServerThatIsDownBehindAPooler(t *testing.T) {
	t.Parallel()
	server, url := privateServer(t)
	began := time.Now()
	require.NoError(t, server.Restart(t.Context()))
	side := sidepool.Open(connectBy(t, "transaction pooler", url))
	defer side.Close()
	require.ErrorContains(t, side.Trouble(t.Context(), began), "restarted")
	require.NoError(t, side.Trouble(t.Context(), time.Now()))

	require.NoError(t, server.Crash())
	require.Error(t, side.Trouble(t.Context(), time.Now()))
	require.NoError(t, server.Start(t.Context()))
	testenv.Eventually(t, "the trouble is over", func() bool { return side.Trouble(t.Context(), time.Now()) == nil })
}

func TestRecoveryIsLoggedOnlyOnceTheDatabaseIsBack(t *testing.T) {
	t.Parallel()
	proxy, err := testenv.StartProxy(testenv.URL(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	logger := testenv.Logger(t)
	sub, err := pgmqpubsub.NewSubscriber(testenv.Connect(t, proxy.URL()), pgmqpubsub.SubscriberConfig{}, logger)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, sub.Close()) })
	_, err = sub.Subscribe(t.Context(), "orders")
	require.NoError(t, err)

	proxy.Cut()
	testenv.Eventually(t, "the outage is logged", func() bool { return logger.Has("Cannot fetch messages") })
	time.Sleep(time.Second) // Time for several more tries.
	assert.False(t, logger.Has("Can fetch messages again"))
	proxy.Resume()
	testenv.Eventually(t, "the recovery is logged", func() bool { return logger.Has("Can fetch messages again") })
}
