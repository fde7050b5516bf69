package faults

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pgmill/pgmill/internal/testenv"
)

type role string

const (
	producer  role = "producer"
	forwarder role = "forwarder"
	consumer  role = "consumer"
	runner    role = "runner"
)

type nodeID struct {
	Role   role
	Number int
}

func (id nodeID) String() string { return fmt.Sprintf("%s-%d", id.Role, id.Number) }

// A veteran suffers every fault but kill -9, so that a leak has the whole run to show.
func (id nodeID) veteran() bool { return id.Number == 1 }

func fleet(c Config) []nodeID {
	ids := []nodeID{{producer, 1}, {producer, 2}}
	if c.uses(PGMQ) || c.uses(AMQP) {
		ids = append(ids, nodeID{consumer, 1}, nodeID{consumer, 2}, nodeID{consumer, 3}, nodeID{forwarder, 1}, nodeID{forwarder, 2})
	}
	if c.uses(Intents) {
		ids = append(ids, nodeID{runner, 1}, nodeID{runner, 2})
	}
	return ids
}

// A node is the supervisor's side of a process, which it outlives.
type node struct {
	id      nodeID
	spec    spec
	proxies []*testenv.Proxy // To Postgres, and then to any broker.
	logs    io.Writer
	// died is told of an end that nobody asked for.
	died func(error)

	lines, dials atomic.Int64
	raced        atomic.Bool

	faulty  sync.Mutex // Held by a fault, which may then replace process.
	process *process
}

type process struct {
	cmd     *exec.Cmd
	orders  io.WriteCloser
	replies chan string
	// needed is set while an end of the process would be a finding.
	needed atomic.Bool
	done   chan struct{}
	err    error // Set before done is closed.
}

// noise counts a node's log lines and its attempts to connect to Postgres.
type noise struct{ lines, dials int64 }

func (n *node) noise() noise { return noise{n.lines.Load(), n.dials.Load()} }

// start starts the node again and again until it comes up, as it cannot while Postgres is down.
func (n *node) start(ctx context.Context) error {
	return await(ctx, n.id.String()+" to start", func(ctx context.Context) (bool, error) {
		if err := n.spawn(); err != nil {
			return false, err
		}
		if _, err := n.reply(ctx); err != nil {
			n.kill()
			time.Sleep(retryDelay)
			return false, err
		}
		n.process.needed.Store(true)
		return true, nil
	})
}

func (n *node) spawn() error {
	self, selfErr := os.Executable()
	encoded, specErr := json.Marshal(n.spec)
	cmd := exec.Command(self)
	cmd.Env = append(os.Environ(), specVariable+"="+string(encoded))
	// Should the supervisor die, the kernel hangs up on a paused group that is left behind.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	stderr, logErr := cmd.StderrPipe()
	if err := errors.Join(selfErr, specErr, inErr, outErr, logErr); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	p := &process{cmd: cmd, orders: stdin, replies: make(chan string, 1), done: make(chan struct{})}
	n.process = p
	go func() {
		defer close(p.done)
		var readers sync.WaitGroup
		readers.Go(func() { n.readLog(stderr) })
		readers.Go(func() { n.readReports(stdout, p.replies) })
		readers.Wait()
		if p.err = cmd.Wait(); p.needed.Load() {
			n.died(fmt.Errorf("%s ended by itself: %s", n.id, cmd.ProcessState))
		}
	}()
	return nil
}

func (n *node) readLog(log io.Reader) {
	for lines := bufio.NewScanner(log); lines.Scan(); {
		n.lines.Add(1)
		if strings.Contains(lines.Text(), "WARNING: DATA RACE") {
			n.raced.Store(true)
		}
		fmt.Fprintln(n.logs, n.id, lines.Text())
	}
}

func (n *node) readReports(reports io.Reader, replies chan<- string) {
	for lines := bufio.NewScanner(reports); lines.Scan(); {
		if lines.Text() == reportDial {
			n.dials.Add(1)
			continue
		}
		select {
		case replies <- lines.Text():
		default: // Whoever asked has given up.
		}
	}
}

func (n *node) ask(ctx context.Context, order string) (string, error) {
	if _, err := fmt.Fprintln(n.process.orders, order); err != nil {
		return "", fmt.Errorf("%s: %w", n.id, err)
	}
	return n.reply(ctx)
}

func (n *node) reply(ctx context.Context) (string, error) {
	select {
	case reply := <-n.process.replies:
		return reply, nil
	case <-n.process.done:
		return "", fmt.Errorf("%s ended: %s", n.id, n.process.cmd.ProcessState)
	case <-time.After(patience):
		return "", fmt.Errorf("%s has not answered for %s", n.id, patience)
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}

func (n *node) signal(s os.Signal) error { return n.process.cmd.Process.Signal(s) }

func (n *node) kill() {
	if n.process != nil {
		n.process.needed.Store(false)
		_ = n.signal(syscall.SIGKILL) // Fails only if it has ended.
		<-n.process.done
	}
}

// stop has the node shut down in order, which a stuck one cannot.
func (n *node) stop() error {
	n.process.needed.Store(false)
	_ = n.process.orders.Close()
	select {
	case <-n.process.done:
	case <-time.After(patience):
		return fmt.Errorf("%s has not shut down within %s", n.id, patience)
	}
	if n.raced.Load() {
		return fmt.Errorf("%s has a data race", n.id)
	}
	if n.process.err != nil {
		return fmt.Errorf("%s did not shut down cleanly: %w", n.id, n.process.err)
	}
	return nil
}
