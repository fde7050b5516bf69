// Package demo starts the shop on private servers, drives orders through it
// while things go wrong, and checks its books. The services know nothing of it.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

// services are in the order they start. The storefront is last, so that the
// others are bound to its events before it takes an order.
var services = []string{"fulfilment", "payments", "storefront"}

// everything is the process that runs all services.
const everything = "all"

// connectionsPerService is the size of a service's pool.
const connectionsPerService = 12

// Options says how to start a [Shop].
type Options struct {
	Transport string
	// Listen is the storefront's address. The default is a free loopback port.
	Listen string
	// Console has the storefront serve the console too.
	Console bool
	// Out gets the progress and the report.
	Out io.Writer
	// Log gets what the services log. If it is nil, the end of that is shown after a failure.
	Log io.Writer
}

// Shop is the running shop: its servers, and a process for each service.
type Shop struct {
	// Pool is connected to the shop's database.
	Pool *pgxpool.Pool
	// Admin is the operator's view of it.
	Admin *admin.Admin

	options   Options
	variables []string
	servers   []io.Closer
	processes []*process
	url       atomic.Pointer[string]
	log       tail
	killed    int
	// crashed is cancelled when a process ends without having been asked to.
	crashed context.Context
	crash   context.CancelCauseFunc
}

// Start returns once the shop takes orders.
func Start(ctx context.Context, options Options) (*Shop, error) {
	s := &Shop{options: options}
	s.crashed, s.crash = context.WithCancelCause(context.Background())
	if err := s.start(ctx); err != nil {
		return nil, errors.Join(s.explain(err), s.Close())
	}
	return s, nil
}

func (s *Shop) start(ctx context.Context) (err error) {
	if !slices.Contains(transport.Names(), s.options.Transport) {
		return fmt.Errorf("there is no transport %q; choose one of %v", s.options.Transport, transport.Names())
	}
	names := services
	if s.options.Transport == transport.Local {
		names = []string{everything}
	}
	if err := s.startServers(ctx, connectionsPerService*len(services)/len(names)); err != nil {
		return err
	}
	for _, name := range names {
		p, err := s.launch(ctx, name)
		if err != nil {
			return err
		}
		s.processes = append(s.processes, p)
		s.printf("Started %s on %s (pid %d)\n", p, s.options.Transport, p.cmd.Process.Pid)
	}
	s.Admin, err = admin.New(ctx, s.Pool, admin.Config{})
	return err
}

func (s *Shop) startServers(ctx context.Context, connections int) error {
	s.printf("Starting Postgres\n")
	postgres, err := testenv.StartPostgres(ctx)
	if err != nil {
		return err
	}
	s.servers = append(s.servers, postgres)
	database, err := postgres.CreateDatabase(ctx)
	if err != nil {
		return err
	}
	own, err := pgxpool.ParseConfig(database)
	if err != nil {
		return err
	}
	own.ConnConfig.RuntimeParams["jit"] = "off" // Compiling the audit's queries takes longer than running them.
	if s.Pool, err = pgxpool.NewWithConfig(ctx, own); err != nil {
		return err
	}
	sized, err := url.Parse(database)
	if err != nil {
		return err
	}
	query := sized.Query()
	query.Set("pool_max_conns", strconv.Itoa(connections))
	sized.RawQuery = query.Encode()
	s.variables = []string{"DATABASE_URL=" + sized.String(), "PGMILL_TRANSPORT=" + s.options.Transport}

	if s.options.Transport == transport.AMQP {
		s.printf("Starting RabbitMQ\n")
		broker, err := testenv.StartRabbitMQ(ctx)
		if err != nil {
			return err
		}
		s.servers = append(s.servers, broker)
		s.variables = append(s.variables, "PGMILL_AMQP_URL="+broker.URL())
	}
	return nil
}

func (s *Shop) launch(ctx context.Context, name string) (*process, error) {
	args := []string{"run", "-attached", "-service", name}
	hasPage := name == "storefront" || name == everything
	if hasPage && s.options.Listen != "" {
		args = append(args, "-listen", s.options.Listen)
	}
	if hasPage && s.options.Console {
		args = append(args, "-console")
	}
	p, err := startProcess(ctx, name, args, s.variables, cmp.Or[io.Writer](s.options.Log, &s.log), s.crash)
	if err == nil && hasPage {
		s.url.Store(&p.url)
	}
	return p, err
}

// restart kills the i-th process with SIGKILL, and starts another in its place.
func (s *Shop) restart(ctx context.Context, i int) error {
	old := s.processes[i]
	old.kill()
	s.killed++
	p, err := s.launch(ctx, old.name)
	if err != nil {
		return err
	}
	s.processes[i] = p
	s.printf("        kill -9 %d: %s is back as pid %d\n", old.cmd.Process.Pid, p, p.cmd.Process.Pid)
	return nil
}

// URL returns the storefront's address.
func (s *Shop) URL() string { return *s.url.Load() }

// Database returns the database's URL, without its password.
func (s *Shop) Database() string {
	address, _ := url.Parse(s.Pool.Config().ConnString()) // startServers has parsed it before.
	return address.Redacted()
}

// Wait returns nil when ctx ends, and an error if a service ends first.
func (s *Shop) Wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case <-s.crashed.Done():
		return context.Cause(s.crashed)
	}
}

func (s *Shop) stopServices() (err error) {
	for _, p := range slices.Backward(s.processes) {
		err = errors.Join(err, p.stop())
	}
	s.processes = nil
	return err
}

// Close stops the services and the servers, and removes the shop's data.
func (s *Shop) Close() error {
	err := s.explain(s.stopServices())
	if s.Pool != nil {
		s.Pool.Close()
	}
	for _, server := range s.servers {
		err = errors.Join(err, server.Close())
	}
	return err
}

// explain adds the services' last words to an error.
func (s *Shop) explain(err error) error {
	if log := s.log.String(); err != nil && log != "" {
		return fmt.Errorf("%w\n\nThe services' log ends:\n%s", err, log)
	}
	return err
}

func (s *Shop) printf(format string, args ...any) { fmt.Fprintf(s.options.Out, format, args...) }
