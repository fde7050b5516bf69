package testenv

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
)

var errNotPrivate = errors.New("the server of DATABASE_URL is not ours to stop; use StartPrivatePostgres")

// Postgres is a server to create databases in. Its methods may be called concurrently.
type Postgres struct {
	admin    *url.URL
	cluster  *cluster // nil for the server of DATABASE_URL
	restarts *trigger // nil for the server of DATABASE_URL
	primary  *cluster // of a standby
	created  sync.Map // URL to name, for each database that has yet to be dropped

	templateMu sync.Mutex // held while the template is built
	template   string
}

// StartPostgres uses the server of DATABASE_URL if that is set, touching only the databases
// that it creates there. Otherwise it is [StartPrivatePostgres].
func StartPostgres(ctx context.Context) (*Postgres, error) {
	return startPostgres(ctx)
}

// StartPrivatePostgres starts a server on a free loopback port, with Postgres's default
// durability. The context bounds the start alone: the server runs until Close.
func StartPrivatePostgres(ctx context.Context) (*Postgres, error) {
	return startPrivatePostgres(ctx)
}

func startPostgres(ctx context.Context, settings ...string) (*Postgres, error) {
	existing := os.Getenv("DATABASE_URL")
	if existing == "" {
		return startPrivatePostgres(ctx, settings...)
	}
	admin, err := url.Parse(existing)
	if err != nil || !isPostgres(admin) {
		return nil, errors.New("DATABASE_URL is not a postgres:// URL")
	}
	if err := execSQL(ctx, existing, "SELECT"); err != nil {
		return nil, fmt.Errorf("DATABASE_URL: %w", err)
	}
	return &Postgres{admin: admin}, nil
}

func startPrivatePostgres(ctx context.Context, settings ...string) (*Postgres, error) {
	c, err := newCluster(ctx, settings...)
	if err != nil {
		return nil, fmt.Errorf("set up Postgres: %w", err)
	}
	return startCluster(ctx, c)
}

func startCluster(ctx context.Context, c *cluster) (p *Postgres, err error) {
	p = &Postgres{cluster: c}
	if p.admin, err = url.Parse(c.url()); err == nil {
		err = c.start(ctx)
	}
	if err == nil {
		p.restarts, err = newTrigger(c.dir.file("restart"), c.restart)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start Postgres: %w", err), c.close())
	}
	return p, nil
}

// CreateDatabase returns the URL of a new database that has pgmq as a SQL-only install.
func (p *Postgres) CreateDatabase(ctx context.Context) (string, error) {
	template, err := p.pgmqTemplate(ctx)
	if err != nil {
		return "", err
	}
	return p.create(ctx, template)
}

// CreateBareDatabase returns the URL of a new, empty database.
func (p *Postgres) CreateBareDatabase(ctx context.Context) (string, error) {
	return p.create(ctx, "template0")
}

func (p *Postgres) pgmqTemplate(ctx context.Context) (string, error) {
	p.templateMu.Lock()
	defer p.templateMu.Unlock()
	if p.template != "" {
		return p.template, nil
	}
	script, err := pgmqSQL(ctx)
	if err != nil {
		return "", err
	}
	database, err := p.CreateBareDatabase(ctx)
	if err != nil {
		return "", err
	}
	if err := execSQL(ctx, database, "CREATE SCHEMA pgmq;\n"+string(script)); err != nil {
		return "", fmt.Errorf("install pgmq: %w", err)
	}
	p.template = p.nameOf(database)
	return p.template, nil
}

func (p *Postgres) create(ctx context.Context, template string) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	// An abandoned CREATE DATABASE could finish after Close has looked for its database.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*patience)
	defer cancel()
	name := "pgmill_test_" + strings.ToLower(rand.Text()[:16])
	if err := execSQL(ctx, p.admin.String(), "CREATE DATABASE "+name+" TEMPLATE "+template); err != nil {
		return "", fmt.Errorf("create a database: %w", err)
	}
	database := *p.admin
	database.Path = "/" + name
	database.RawQuery = withoutParameters(database.RawQuery, "dbname", "database")
	p.created.Store(database.String(), name)
	return database.String(), nil
}

// nameOf returns the name behind a URL that create returned, or "" once it has been dropped.
func (p *Postgres) nameOf(database string) string {
	name, _ := p.created.Load(database)
	s, _ := name.(string)
	return s
}

func (p *Postgres) drop(database string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	defer cancel()
	name := p.nameOf(database)
	if name == "" {
		return nil
	}
	if err := execSQL(ctx, p.admin.String(), "DROP DATABASE IF EXISTS "+name+" WITH (FORCE)"); err != nil {
		return fmt.Errorf("drop database %s: %w", name, err)
	}
	p.created.Delete(database)
	return nil
}

// Restart shuts a private server down in order, ending its sessions, and starts it again.
func (p *Postgres) Restart(ctx context.Context) error {
	if p.cluster == nil {
		return errNotPrivate
	}
	return p.cluster.restart(ctx)
}

// Crash stops a private server at once, without a checkpoint: the next Start runs recovery.
func (p *Postgres) Crash() error {
	if p.cluster == nil {
		return errNotPrivate
	}
	p.cluster.crash()
	return nil
}

// Start brings a private server back on its old port and waits until it answers.
// It does nothing to one that is running.
func (p *Postgres) Start(ctx context.Context) error {
	if p.cluster == nil {
		return errNotPrivate
	}
	return p.cluster.start(ctx)
}

// RestartCommand returns a command line that calls Restart and waits for it, as Watermill's
// tests.Features.RestartServiceCommand wants. Commands that run at once take turns.
// The command fails unless the server is private.
func (p *Postgres) RestartCommand() []string {
	if p.cluster == nil {
		return []string{"/bin/sh", "-c", `echo "$0" >&2; exit 1`, errNotPrivate.Error()}
	}
	return p.restarts.command()
}

// Close stops a private server and removes its files. On the server of DATABASE_URL it drops
// the databases that were created. It may be called more than once.
func (p *Postgres) Close() (err error) {
	if p.cluster != nil {
		p.restarts.close()
		return p.cluster.close()
	}
	for database := range p.created.Range {
		err = errors.Join(err, p.drop(database.(string)))
	}
	return err
}

func isPostgres(u *url.URL) bool { return u.Scheme == "postgres" || u.Scheme == "postgresql" }

// withoutParameters leaves the rest of a query as it was spelled, which re-encoding would not.
func withoutParameters(query string, names ...string) string {
	return strings.Join(slices.DeleteFunc(strings.Split(query, "&"), func(parameter string) bool {
		name, _, _ := strings.Cut(parameter, "=")
		return name == "" || slices.Contains(names, name)
	}), "&")
}

func withConn(ctx context.Context, database string, use func(*pgx.Conn) error) error {
	conn, err := pgx.Connect(ctx, database)
	if err != nil {
		return err
	}
	return errors.Join(use(conn), conn.Close(ctx))
}

func execSQL(ctx context.Context, database, sql string) error {
	return withConn(ctx, database, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql)
		return err
	})
}
