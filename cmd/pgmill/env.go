package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/transport"
)

const connectTimeout = 10 * time.Second

// env is what a command works on.
type env struct {
	*terminal
	flags  globals
	config transport.Config
	pool   *pgxpool.Pool // Nil before connect.
	opened []io.Closer
}

func newEnv(flags globals, con *terminal) (*env, error) {
	config, err := transport.Load(string(flags.Config))
	return &env{terminal: con, flags: flags, config: config}, err
}

// errBadURL quotes nothing. What is shown of a malformed URL may be its password.
var errBadURL = usage("cannot read the database URL; check its options and the files they name, " +
	"and percent-encode any @ / ? # or %% in the password")

func (e *env) connect(ctx context.Context) error {
	url := e.flags.DatabaseURL
	if url == "" {
		return usage("name the database with --database-url or DATABASE_URL")
	}
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return errBadURL
	}
	conn := config.ConnConfig
	if strings.Contains(conn.Host+conn.Database, "@") {
		return errBadURL // Part of the password was taken for one of these.
	}
	if !strings.Contains(url, "default_query_exec_mode") {
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe // It works behind any pooler.
	}
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, connectTimeout)
	conn.RuntimeParams["application_name"] = cmp.Or(conn.RuntimeParams["application_name"], "pgmill")
	if e.pool, err = pgxpool.NewWithConfig(context.WithoutCancel(ctx), config); err != nil {
		return err
	}
	return e.pool.Ping(ctx)
}

func (e *env) close() {
	for _, opened := range slices.Backward(e.opened) {
		_ = opened.Close() // The work is done, and its result stands.
	}
	if e.pool != nil {
		e.pool.Close()
	}
}

// namedSchemas returns those of --schema, or else those that the config names.
func (e *env) namedSchemas() (names []string) {
	names = texts[string](e.flags.Schema)
	if c := e.config; names == nil {
		names = []string{c.Outbox.Schema, c.Forwarder.Schema, c.Inbox.Schema, c.Intents.Schema, c.Consumer.Schema}
		if c.Transport == transport.SQL {
			names = append(names, cmp.Or(c.SQL.Schema, pgmill.DefaultSchema))
		}
	}
	return distinct(names)
}

func distinct(names []string) []string {
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

func orDefaultSchema(names []string) []string {
	if len(names) == 0 {
		return []string{pgmill.DefaultSchema}
	}
	return names
}

// allSchemas returns those of --schema, or else the config's and all in the database.
func (e *env) allSchemas(ctx context.Context) ([]string, error) {
	if len(e.flags.Schema) > 0 {
		return e.namedSchemas(), nil
	}
	found, err := entries.FindSchemas(ctx, e.pool)
	return distinct(append(found, e.namedSchemas()...)), err
}

// The budgets of an Admin: the library's own, and one that nothing exhausts.
const (
	quickly time.Duration = 0
	exactly               = 365 * 24 * time.Hour
)

// admin connects, and returns the Admin of the schemas of --schema, or of all.
func (e *env) admin(ctx context.Context, budget time.Duration) (*admin.Admin, error) {
	if err := e.connect(ctx); err != nil {
		return nil, err
	}
	config := admin.Config{Schemas: e.namedSchemas(), KeyHeader: e.config.Consumer.KeyHeader, Budget: budget}
	a, err := admin.New(ctx, e.pool, config)
	if err != nil || len(e.flags.Schema) > 0 {
		return a, err
	}
	// The config's schemas have been checked, and do not hide the others.
	config.Schemas = nil
	return admin.New(ctx, e.pool, config)
}

// side returns the connections for pgmill's own statements, until the command ends.
func (e *env) side() *sidepool.Pool {
	side := sidepool.Open(e.pool)
	e.opened = append(e.opened, closer(side.Close))
	return side
}

type closer func()

func (c closer) Close() error {
	c()
	return nil
}

// onPGMQ reports whether the config's transport, or else the default one, is pgmq.
func (e *env) onPGMQ() bool {
	return slices.Contains([]string{"", transport.PGMQQueue, transport.PGMQTopics}, e.config.Transport)
}

// ownQueue returns the queue that the config's service reads, if it names one.
func (e *env) ownQueue() string {
	switch c := e.config; {
	case c.Transport == transport.Local:
		return cmp.Or(c.Service, transport.Local)
	case c.Transport == transport.PGMQTopics:
		return cmp.Or(c.PGMQ.Subscriber.Queue, c.Service)
	case e.onPGMQ():
		return cmp.Or(c.PGMQ.Subscriber.Queue, c.PGMQ.Publisher.Queue, c.Service)
	default:
		return c.Service
	}
}

// ownSchemas returns those of --schema, or else those of the service whose config
// is given, or else all.
func (e *env) ownSchemas(ctx context.Context) ([]string, error) {
	if named := e.namedSchemas(); len(named) > 0 || e.flags.Config != "" {
		return orDefaultSchema(named), nil
	}
	schemas, err := e.allSchemas(ctx)
	if err == nil && len(schemas) == 0 {
		err = errors.New("this database has no schema of pgmill's; check the URL, or run pgmill migrate")
	}
	return schemas, err
}

// requireSomething fails for a database that pgmill has never worked in, whose empty
// listings would mislead.
func (e *env) requireSomething(ctx context.Context) error {
	schemas, err := e.allSchemas(ctx)
	if err != nil || len(schemas) > 0 {
		return err
	}
	in, err := pgmq.Inspect(ctx, e.side())
	if err == nil && !in.Installed {
		err = errors.New("this database has neither pgmq nor a schema of pgmill's; check the URL, or run pgmill migrate")
	}
	return err
}

// adoptDeadLetters has the config's transport move into the service's queue the dead
// letters that it kept elsewhere before schema 8. A service does so when it starts.
func (e *env) adoptDeadLetters(ctx context.Context, a *admin.Admin) {
	if !slices.Contains([]string{transport.Local, transport.AMQP, transport.SQL}, e.config.Transport) || e.ownQueue() == "" {
		return
	}
	services, _ := a.Services(ctx) // If they cannot be read, it does no harm to go on.
	if slices.ContainsFunc(services, func(s admin.Service) bool { return s.Queue == e.ownQueue() }) {
		return
	}
	if t, err := transport.Open(ctx, e.pool, e.config, nil); err != nil {
		e.warn(fmt.Errorf("dead letters from before the upgrade may be missing: %w", err))
	} else {
		e.opened = append(e.opened, t)
	}
}
