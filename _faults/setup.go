package faults

import (
	"context"
	_ "embed"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

//go:embed schema.sql
var schemaSQL string

// setUp starts the servers and the nodes. Whatever it returns, tearDown must follow.
func (r *run) setUp(ctx context.Context, died func(error)) error {
	var servers errgroup.Group
	servers.Go(func() error { return r.startDatabase(ctx) })
	if r.uses(AMQP) {
		servers.Go(func() (err error) {
			r.broker, err = testenv.StartRabbitMQ(ctx)
			return err
		})
	}
	if err := servers.Wait(); err != nil {
		return err
	}
	for _, id := range fleet(r.Config) {
		if err := r.addNode(id, died); err != nil {
			return err
		}
	}
	return r.eachNode(func(n *node) error { return n.start(ctx) })
}

func (r *run) startDatabase(ctx context.Context) (err error) {
	if r.postgres, err = testenv.StartPrivatePostgres(ctx); err != nil {
		return err
	}
	if r.url, err = r.postgres.CreateDatabase(ctx); err != nil {
		return err
	}
	if r.pool, err = pgxpool.New(ctx, r.url); err != nil {
		return err
	}
	if err := pgmill.Migrate(ctx, r.pool, PGMQ.schema(), AMQP.schema(), Intents.schema()); err != nil {
		return err
	}
	for _, statement := range []string{
		schemaSQL,
		fmt.Sprintf(`insert into keys select road, generate_series(0, %d) from unnest(array['%s', '%s', '%s']) as road`, keysPerRoad-1, PGMQ, AMQP, Intents),
		r.sabotage,
		// Crashes come about once a minute, and would keep putting off a vacuum that does too.
		`alter system set autovacuum_naptime = '5s'`,
		`select pg_reload_conf()`,
	} {
		if _, err := r.pool.Exec(ctx, statement); err != nil {
			return fmt.Errorf("prepare the database: %w", err)
		}
	}
	return nil
}

func (r *run) addNode(id nodeID, died func(error)) (err error) {
	n := &node{id: id, spec: spec{ID: id, Mix: r.Mix, Unordered: r.unordered}, logs: r.Logs, died: died}
	r.nodes[id] = n
	through := func(server string) (string, error) {
		proxy, err := testenv.StartProxy(server)
		if err != nil {
			return "", err
		}
		n.proxies = append(n.proxies, proxy)
		return proxy.URL(), nil
	}
	if n.spec.Postgres, err = through(r.url); err == nil && r.broker != nil {
		n.spec.Broker, err = through(r.broker.URL())
	}
	return err
}

// openTransport is the supervisor's own view of a road, past the proxies.
func (r *run) openTransport(ctx context.Context, road Road) (*transport.Transport, error) {
	var direct spec
	if r.broker != nil {
		direct.Broker = r.broker.URL()
	}
	return transport.Open(ctx, r.pool, direct.transportConfig(road), nil)
}

func (r *run) eachNode(do func(*node) error) error {
	var all errgroup.Group
	for _, n := range r.nodes {
		all.Go(func() error { return do(n) })
	}
	return all.Wait()
}

func (r *run) tearDown() (err error) {
	for _, n := range r.nodes {
		n.kill()
		for _, proxy := range n.proxies {
			err = errors.Join(err, proxy.Close())
		}
	}
	if r.pool != nil {
		r.pool.Close()
	}
	if r.postgres != nil {
		err = errors.Join(err, r.postgres.Close())
	}
	if r.broker != nil {
		err = errors.Join(err, r.broker.Close())
	}
	return err
}
