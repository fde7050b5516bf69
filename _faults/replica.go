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

// A replica is the supervisor's side of a process, which it outlives.
type replica struct {
	spec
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

// noise counts a replica's log lines and its attempts to connect to Postgres.
type noise struct{ lines, dials int64 }

func (r *replica) noise() noise { return noise{r.lines.Load(), r.dials.Load()} }

// start starts the replica again and again until it comes up, as it cannot while Postgres is down.
func (r *replica) start(ctx context.Context) error {
	return await(ctx, patience, r.Name+" to start", func(ctx context.Context) (bool, error) {
		if err := r.spawn(); err != nil {
			return false, err
		}
		if _, err := r.reply(ctx); err != nil {
			r.kill()
			time.Sleep(5 * retryDelay)
			return false, err
		}
		r.process.needed.Store(true)
		return true, nil
	})
}

func (r *replica) spawn() error {
	self, selfErr := os.Executable()
	encoded, specErr := json.Marshal(r.spec)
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
	r.process = p
	go func() {
		defer close(p.done)
		var readers sync.WaitGroup
		readers.Go(func() { r.readLog(stderr) })
		readers.Go(func() { r.readReports(stdout, p.replies) })
		readers.Wait()
		if p.err = cmd.Wait(); p.needed.Load() && cmd.ProcessState.ExitCode() != killedByMessage {
			r.died(fmt.Errorf("%s ended by itself: %s", r.Name, cmd.ProcessState))
		}
	}()
	return nil
}

func (r *replica) readLog(log io.Reader) {
	for lines := bufio.NewScanner(log); lines.Scan(); {
		r.lines.Add(1)
		if strings.Contains(lines.Text(), "WARNING: DATA RACE") {
			r.raced.Store(true)
		}
		fmt.Fprintln(r.logs, r.Name, lines.Text())
	}
}

func (r *replica) readReports(reports io.Reader, replies chan<- string) {
	for lines := bufio.NewScanner(reports); lines.Scan(); {
		if lines.Text() == reportDial {
			r.dials.Add(1)
			continue
		}
		select {
		case replies <- lines.Text():
		default: // Whoever asked has given up.
		}
	}
}

func (r *replica) ask(ctx context.Context, order string) (string, error) {
	if _, err := fmt.Fprintln(r.process.orders, order); err != nil {
		return "", fmt.Errorf("%s: %w", r.Name, err)
	}
	return r.reply(ctx)
}

func (r *replica) reply(ctx context.Context) (string, error) {
	select {
	case reply := <-r.process.replies:
		return reply, nil
	case <-r.process.done:
		return "", fmt.Errorf("%s ended: %s", r.Name, r.process.cmd.ProcessState)
	case <-time.After(patience):
		return "", fmt.Errorf("%s has not answered for %s", r.Name, patience)
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}

func (r *replica) signal(s os.Signal) error { return r.process.cmd.Process.Signal(s) }

func (r *replica) kill() {
	if r.process != nil {
		r.process.needed.Store(false)
		_ = r.signal(syscall.SIGKILL) // Fails only if it has ended.
		<-r.process.done
	}
}

// stop has the replica shut down in order, which a stuck one cannot.
func (r *replica) stop() error {
	r.process.needed.Store(false)
	_ = r.process.orders.Close()
	select {
	case <-r.process.done:
	case <-time.After(patience):
		return fmt.Errorf("%s has not shut down within %s", r.Name, patience)
	}
	if r.raced.Load() {
		return fmt.Errorf("%s has a data race", r.Name)
	}
	if r.process.err != nil {
		return fmt.Errorf("%s did not shut down cleanly: %w", r.Name, r.process.err)
	}
	return nil
}
