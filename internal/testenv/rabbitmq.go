package testenv

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
)

// erlangFlags keeps idle schedulers from spinning, and the node's own port on loopback.
const erlangFlags = "+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false " +
	"-kernel inet_dist_use_interface {127,0,0,1}"

var rabbitMQProgram = program{
	name: "rabbitmq-server",
	// Debian's comes first: what it puts on PATH is a wrapper for the system's own broker.
	places: []string{
		"/usr/lib/rabbitmq/bin/rabbitmq-server",
		"rabbitmq-server",
		"/opt/homebrew/sbin/rabbitmq-server",
		"/usr/local/sbin/rabbitmq-server",
	},
	conda: "rabbitmq-server",
	apt:   "rabbitmq-server",
	brew:  "rabbitmq",
}

var sharedRabbitMQ = shared(StartRabbitMQ)

// AMQPURL returns the broker of AMQP_URL, or else one that the package's tests share.
// Tests are not isolated on it: each must give its queues and exchanges unique names.
func AMQPURL(t testing.TB) string {
	t.Helper()
	if url := os.Getenv("AMQP_URL"); url != "" {
		return url
	}
	broker, err := sharedRabbitMQ()
	check(t, err)
	return broker.URL()
}

// RabbitMQ is a private broker. Its methods may be called concurrently.
type RabbitMQ struct {
	dir     *workdir
	program string
	port    int
	env     []string
	epmd    *process

	mu     sync.Mutex // held for a whole start, stop or restart
	server *process
	closed bool
}

// StartRabbitMQ starts a private broker on a free loopback port, whatever AMQP_URL says.
// The context bounds the start alone: the broker runs until Close.
func StartRabbitMQ(ctx context.Context) (*RabbitMQ, error) {
	program, err := os.Getenv("RABBITMQ_SERVER"), error(nil)
	if program == "" {
		if program, err = rabbitMQProgram.path(ctx, nil); err != nil {
			return nil, err
		}
	}
	dir, err := newWorkdir("rabbitmq", nil)
	if err != nil {
		return nil, err
	}
	r := &RabbitMQ{dir: dir, program: program}
	if err := r.setUp(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("set up RabbitMQ: %w", err), r.Close())
	}
	if err := r.Start(ctx); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *RabbitMQ) setUp(ctx context.Context) (err error) {
	var nodePort, epmdPort int
	for _, port := range []*int{&r.port, &nodePort, &epmdPort} {
		if *port, err = freePort(); err != nil {
			return err
		}
	}
	err = errors.Join(
		r.dir.write("plugins", "[].\n"),
		r.dir.write("rabbitmq.conf", "listeners.tcp.1 = "+loopback(r.port)+"\n"),
	)
	if err != nil {
		return err
	}
	r.env = []string{
		"PATH=" + filepath.Dir(r.program) + ":" + os.Getenv("PATH") +
			":/opt/homebrew/opt/erlang/bin:/usr/local/opt/erlang/bin",
		"LC_ALL=C.UTF-8",
		"ERL_EPMD_ADDRESS=127.0.0.1",
		"ERL_EPMD_PORT=" + strconv.Itoa(epmdPort),
		"RABBITMQ_DIST_PORT=" + strconv.Itoa(nodePort),
		"RABBITMQ_NODENAME=pgmill@localhost",
		"RABBITMQ_CONF_ENV_FILE=" + r.dir.file("absent"),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + r.dir.file("absent.config"),
		"RABBITMQ_CONFIG_FILE=" + r.dir.file("rabbitmq.conf"),
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + r.dir.file("plugins"),
		"RABBITMQ_MNESIA_BASE=" + r.dir.file("data"),
		"RABBITMQ_LOG_BASE=" + r.dir.path,
		"RABBITMQ_LOGS=-",
		"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=" + erlangFlags,
		"RUNNING_UNDER_SYSTEMD=true", // The start script then becomes the broker, and signals reach it.
	}

	// Left to itself, the broker would start Erlang's port mapper as a daemon that stays behind.
	epmd := tethered("KILL", "epmd")
	epmd.Env = r.env
	r.epmd, err = r.dir.serve(ctx, epmd, syscall.SIGKILL, func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", loopback(epmdPort))
		if err != nil {
			return err
		}
		return conn.Close()
	})
	return err
}

// URL returns the broker's address, which stays the same across restarts.
func (r *RabbitMQ) URL() string { return "amqp://guest:guest@" + loopback(r.port) + "/" }

// Start brings the broker back with its data and waits until it answers.
// It does nothing to one that is running.
func (r *RabbitMQ) Start(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.startLocked(ctx)
}

// Restart shuts the broker down in order and starts it again.
func (r *RabbitMQ) Restart(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.server.stop(syscall.SIGTERM)
	return r.startLocked(ctx)
}

func (r *RabbitMQ) startLocked(ctx context.Context) (err error) {
	if r.closed {
		return errClosed
	}
	if r.server.running() {
		return nil
	}
	cmd := tethered("KILL", r.program)
	// Linux shares the cores among sessions, and each Postgres backend has one. Without its own,
	// the broker takes minutes to start beside a busy database.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Env = r.env
	r.server, err = r.dir.serve(ctx, cmd, syscall.SIGKILL, func(context.Context) error {
		conn, err := amqp.Dial(r.URL())
		if err != nil {
			return err
		}
		return conn.Close()
	})
	if err != nil {
		return fmt.Errorf("start RabbitMQ: %w", err)
	}
	return nil
}

// Kill ends the broker with SIGKILL and waits until it has gone.
func (r *RabbitMQ) Kill() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return errClosed
	}
	r.server.stop(syscall.SIGKILL)
	return nil
}

// Close stops the broker and removes its files. It may be called more than once.
func (r *RabbitMQ) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	r.closed = true
	r.server.stop(syscall.SIGKILL)
	r.epmd.stop(syscall.SIGKILL)
	return r.dir.remove()
}
