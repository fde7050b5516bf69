package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

const connectTimeout = 10 * time.Second

// env is what a command works on.
type env struct {
	*console
	flags  globals
	config transport.Config
	pool   *pgxpool.Pool // Nil before connect.
	opened []io.Closer
}

func newEnv(flags globals, con *console) (*env, error) {
	config, err := transport.Load(string(flags.Config))
	return &env{console: con, flags: flags, config: config}, err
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
	for _, name := range e.flags.Schema {
		names = append(names, string(name))
	}
	if c := e.config; names == nil {
		names = []string{c.Outbox.Schema, c.Forwarder.Schema, c.Inbox.Schema, c.Intents.Schema}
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
	rows, _ := e.pool.Query(ctx, `select schemaname::text from pg_catalog.pg_tables
		where tablename in ('migrations', 'outbox', 'outbox_sent') group by 1 having count(*) = 3`)
	found, err := pgx.CollectRows(rows, pgx.RowTo[string])
	return distinct(append(found, e.namedSchemas()...)), err
}

// pgmq returns the Admin of the database's queues, or nil if there is no pgmq.
func (e *env) pgmq(ctx context.Context) (*pgmqpubsub.Admin, error) {
	admin := pgmqpubsub.NewAdmin(e.pool)
	_, err := admin.Installation(ctx)
	if errors.Is(err, pgmqpubsub.ErrNotInstalled) {
		return nil, nil
	}
	return admin, err
}

// road opens the configured transport if it is one that keeps its own dead
// letters and unrouted messages, and otherwise returns nil.
func (e *env) road(ctx context.Context) (*transport.Transport, error) {
	if name := e.config.Transport; name != transport.AMQP && name != transport.SQL {
		return nil, nil
	}
	t, err := transport.Open(ctx, e.pool, e.config, nil)
	if err == nil {
		e.opened = append(e.opened, t)
	}
	return t, err
}

func (e *env) intents(schema string) (*intentstore.Store, error) {
	store, err := intentstore.NewStore(e.pool, intentstore.StoreConfig{Schema: schema})
	if err == nil {
		e.opened = append(e.opened, store)
	}
	return store, err
}

// places is everywhere that messages can be.
type places struct {
	pgmq    *pgmqpubsub.Admin // Nil if there is no pgmq.
	schemas []string
	// shelves are those of the amqp or sql transport, by the state of their entries.
	shelves map[string]transport.Shelf
}

// everywhere connects, and finds what the database and the config have.
func everywhere(ctx context.Context, e *env) (p places, err error) {
	if err := e.connect(ctx); err != nil {
		return p, err
	}
	if p.pgmq, err = e.pgmq(ctx); err != nil {
		return p, err
	}
	if p.schemas, err = e.allSchemas(ctx); err != nil {
		return p, err
	}
	road, err := e.road(ctx)
	switch {
	case err != nil:
		return p, err
	case road != nil:
		p.shelves = map[string]transport.Shelf{unrouted: road.Unrouted()}
		if e.config.Service != "" {
			p.shelves[deadLetter] = road.DeadLetters()
		}
	case p.pgmq == nil && len(p.schemas) == 0:
		return p, errNothingHere
	}
	return p, nil
}

var errNothingHere = errors.New("this database has neither pgmq nor a schema of pgmill's; check the URL, or run pgmill migrate")
