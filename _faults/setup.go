package faults

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
)

//go:embed schema.sql
var schemaSQL string

const (
	// The replicas are no superuser, which would be exempt from the connection limit.
	roleSQL = `
		create role app login;
		do $$ begin execute format('grant create on database %I to app', current_database()); end $$;
		grant all on schema pgmq to app;
		grant all on all tables in schema public, pgmq to app;
		grant all on all sequences in schema public, pgmq to app`

	// This takes the services and a scale.
	addKeysSQL = `insert into keys (service, stream, burst, width, lead)
		select service, stream, burst, keys / 2, 4 * burst from unnest($1::text[]) as service, (values
			('entries', 8 * $2, 4 * $2), ('mixed', 2 * $2, 3), ('commands', 2 * $2, 3), ('timers', 1, 0)) as s (stream, keys, burst),
			generate_series(1, keys)`

	// Crashes come about once a minute, and would keep putting off a vacuum that does too.
	frequentVacuum = `autovacuum_naptime = '5s'`
)

// setUp starts the servers and the replicas. Whatever it returns, tearDown must follow.
func (r *run) setUp(ctx context.Context, died func(error)) (err error) {
	var servers errgroup.Group
	servers.Go(func() error { return r.startDatabase(ctx) })
	if r.usesBroker() {
		servers.Go(func() (err error) {
			r.broker, err = testenv.StartRabbitMQ(ctx)
			return err
		})
	}
	if err := servers.Wait(); err != nil {
		return err
	}
	direct := strings.Replace(r.url, "postgres@", "app@", 1)
	if r.pooler, err = testenv.StartPgBouncer(ctx, direct); err != nil {
		return err
	}
	for i, server := range [replicas]string{direct, r.pooler.URL(), direct} {
		if err := r.addReplica(spec{Name: fmt.Sprint("replica-", i+1), Postgres: server, Pooled: server != direct}, died); err != nil {
			return err
		}
	}
	if err := r.eachReplica(func(replica *replica) error { return replica.start(ctx) }); err != nil {
		return err
	}
	if r.admin, err = admin.New(ctx, r.pool, admin.Config{}); err != nil {
		return err
	}
	return r.exec(ctx, `call add_triggers();`+r.sabotage)
}

func (r *run) startDatabase(ctx context.Context) (err error) {
	if r.postgres, err = testenv.StartPrivatePostgres(ctx); err != nil {
		return err
	}
	if r.url, err = r.postgres.CreateDatabase(ctx); err != nil {
		return err
	}
	if r.pool, err = pgxpool.New(ctx, r.url+"&application_name=supervisor&pool_max_conns=12"); err != nil {
		return err
	}
	return inTurn(
		func() error { return r.exec(ctx, schemaSQL+roleSQL) },
		func() error { return r.exec(ctx, addKeysSQL, r.services, min(1+r.Rate/750, 8)) },
		func() error { return r.configure(ctx, frequentVacuum) },
	)
}

func (r *run) configure(ctx context.Context, setting string) error {
	return errors.Join(r.exec(ctx, `alter system set `+setting), r.exec(ctx, `select pg_reload_conf()`))
}

func (r *run) addReplica(s spec, died func(error)) (err error) {
	s.Services, s.Rate, s.Lease = r.services, r.Rate, r.Lease
	added := &replica{spec: s, logs: r.Logs, died: died}
	r.replicas = append(r.replicas, added)
	through := func(server string) (string, error) {
		proxy, err := testenv.StartProxy(server)
		if err != nil {
			return "", err
		}
		added.proxies = append(added.proxies, proxy)
		return proxy.URL(), nil
	}
	if added.Postgres, err = through(s.Postgres); err == nil && r.broker != nil {
		added.Broker, err = through(r.broker.URL())
	}
	return err
}

func (r *run) eachReplica(do func(*replica) error) error {
	var all errgroup.Group
	for _, replica := range r.replicas {
		all.Go(func() error { return do(replica) })
	}
	return all.Wait()
}

func (r *run) tearDown() (err error) {
	for _, replica := range r.replicas {
		replica.kill()
		for _, proxy := range replica.proxies {
			err = errors.Join(err, proxy.Close())
		}
	}
	if r.pool != nil {
		r.pool.Close()
	}
	if r.pooler != nil {
		err = errors.Join(err, r.pooler.Close())
	}
	if r.postgres != nil {
		err = errors.Join(err, r.postgres.Close())
	}
	if r.broker != nil {
		err = errors.Join(err, r.broker.Close())
	}
	return err
}
