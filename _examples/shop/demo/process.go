package demo

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// ReadyPrefix starts the line that a service prints once it consumes and serves
// HTTP. The rest of the line is its URL.
const ReadyPrefix = "ready on "

// patience bounds every wait. It is sized for a heavily loaded machine.
const patience = time.Minute

// settings are far below their defaults, so that failed work and that of a killed
// service are taken up again while you watch. The environment overrides them.
var settings = []string{
	"PGMILL_CONSUMER_LEASE=2s", "PGMILL_CONSUMER_RETRY_DELAY=200ms",
	"PGMILL_FORWARDER_LEASE=2s", "PGMILL_FORWARDER_RETRY_DELAY=200ms",
	"PGMILL_INTENTS_GRACE=2s", "PGMILL_INTENTS_RETRY_DELAY=200ms",
}

// process is this program again, running a service. It stops when its standard
// input closes, which the kernel sees to however the demo ends.
type process struct {
	name, url string
	cmd       *exec.Cmd
	stdin     io.Closer
	ending    atomic.Bool
	done      chan struct{}
}

// startProcess returns once the service is ready. crashed is called if it ends unasked.
func startProcess(ctx context.Context, name string, args, variables []string, log io.Writer, crashed func(error)) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	p := &process{name: name, cmd: exec.Command(self, args...), done: make(chan struct{})}
	p.cmd.Env, p.cmd.Stderr = slices.Concat(settings, os.Environ(), variables), log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // Ctrl-C goes to the demo alone, which stops things in order.
	if p.stdin, err = p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	ready := make(chan string, 1)
	go func() {
		defer close(p.done)
		line, _ := bufio.NewReader(stdout).ReadString('\n')
		if url, ok := strings.CutPrefix(strings.TrimSpace(line), ReadyPrefix); ok {
			ready <- url
		}
		if _ = p.cmd.Wait(); !p.ending.Load() {
			crashed(fmt.Errorf("%s ended by itself: %s", p, p.cmd.ProcessState))
		}
	}()

	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	select {
	case p.url = <-ready:
		return p, nil
	case <-p.done:
		return nil, fmt.Errorf("%s did not start: %s", p, p.cmd.ProcessState)
	case <-ctx.Done():
		p.kill()
		return nil, fmt.Errorf("%s did not start: %w", p, context.Cause(ctx))
	}
}

func (p *process) String() string {
	if p.name == everything {
		return "the whole shop"
	}
	return p.name
}

func (p *process) kill() {
	p.ending.Store(true)
	_ = p.cmd.Process.Kill() // It fails only if the process has ended.
	<-p.done
}

// stop asks the process to end, and reports it if that does not go cleanly.
func (p *process) stop() error {
	select {
	case <-p.done:
		return nil // It was killed, or has been reported as crashed.
	default:
	}
	p.ending.Store(true)
	p.stdin.Close()
	select {
	case <-p.done:
	case <-time.After(patience):
		p.kill()
	}
	if !p.cmd.ProcessState.Success() {
		return fmt.Errorf("%s did not stop cleanly: %s", p, p.cmd.ProcessState)
	}
	return nil
}

const tailBytes = 4 << 10

// tail keeps the last lines that were written to it.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.text = append(t.text, p...); len(t.text) > tailBytes {
		_, t.text, _ = bytes.Cut(t.text[len(t.text)-tailBytes:], []byte("\n"))
	}
	return len(p), nil
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(t.text)
}
