package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"

	"github.com/jackc/pgx/v5"
)

// How Postgres reads signals.
const (
	fastShutdown      = syscall.SIGINT
	immediateShutdown = syscall.SIGQUIT
)

var errClosed = errors.New("the server is closed")

var postgresProgram = program{
	name: "postgres",
	places: []string{
		"postgres",
		"/usr/lib/postgresql/*/bin/postgres",
		"/opt/homebrew/opt/postgresql*/bin/postgres",
		"/usr/local/opt/postgresql*/bin/postgres",
	},
	beside: "initdb",
	conda:  "postgresql",
	apt:    "postgresql",
	brew:   "postgresql@18",
}

// A cluster is a private Postgres server: its files, its port and its process.
type cluster struct {
	dir      *workdir
	postgres string // the path of the server program
	port     int
	settings []string

	mu     sync.Mutex // held for a whole start, stop or restart
	server *process
	closed bool
}

// newCluster creates the files of a server that will run with the "name=value" settings.
func newCluster(ctx context.Context, settings ...string) (*cluster, error) {
	return newClusterBy(ctx, settings, "initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C")
}

// newClusterBy has one of Postgres's programs create the files.
func newClusterBy(ctx context.Context, settings []string, program string, args ...string) (*cluster, error) {
	user, err := unprivileged()
	if err != nil {
		return nil, err
	}
	postgres, err := findPostgres(ctx, user)
	if err != nil {
		return nil, err
	}
	dir, err := newWorkdir("postgres", user)
	if err != nil {
		return nil, err
	}
	c := &cluster{dir: dir, postgres: postgres, settings: settings}
	err = dir.run(ctx, filepath.Join(filepath.Dir(postgres), program), append(args, "--pgdata=data", "--no-sync")...)
	if err == nil {
		c.port, err = freePort()
	}
	if err != nil {
		return nil, errors.Join(err, dir.remove())
	}
	return c, nil
}

func findPostgres(ctx context.Context, user *syscall.Credential) (string, error) {
	bin := os.Getenv("POSTGRES_BIN")
	if bin == "" {
		path, err := postgresProgram.path(ctx, user)
		if err != nil {
			return "", err
		}
		return filepath.EvalSymlinks(path)
	}
	path, ok := postgresProgram.find(user, filepath.Join(bin, "postgres"))
	if !ok || !filepath.IsAbs(path) {
		return "", fmt.Errorf("POSTGRES_BIN: %q is not the absolute path of a folder "+
			"with initdb and postgres that a user other than root can run", bin)
	}
	return filepath.EvalSymlinks(path)
}

func (c *cluster) url() string {
	return "postgres://postgres@" + loopback(c.port) + "/postgres?sslmode=disable"
}

func (c *cluster) start(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.startLocked(ctx)
}

func (c *cluster) restart(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.server.stop(fastShutdown)
	return c.startLocked(ctx)
}

func (c *cluster) startLocked(ctx context.Context) (err error) {
	if c.closed {
		return errClosed
	}
	if c.server.running() {
		return nil
	}
	args := []string{"-D", "data", "-h", "127.0.0.1", "-p", strconv.Itoa(c.port), "-k", "", "-N", "400",
		"-c", "cluster_name=" + c.name()}
	for _, setting := range c.settings {
		args = append(args, "-c", setting)
	}
	c.server, err = c.dir.serve(ctx, tethered("QUIT", c.postgres, args...), immediateShutdown, c.ready)
	return err
}

func (c *cluster) name() string { return filepath.Base(c.dir.path) }

// ready succeeds when this server, and not another that took the port, answers queries.
func (c *cluster) ready(ctx context.Context) error {
	return withConn(ctx, c.url(), func(conn *pgx.Conn) error {
		var name string
		if err := conn.QueryRow(ctx, "SHOW cluster_name").Scan(&name); err != nil {
			return err
		}
		if name != c.name() {
			return fmt.Errorf("another server has port %d", c.port)
		}
		return nil
	})
}

func (c *cluster) crash() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.server.stop(immediateShutdown)
}

func (c *cluster) close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	c.server.stop(immediateShutdown)
	return c.dir.remove()
}
