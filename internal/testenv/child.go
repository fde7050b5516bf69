package testenv

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const childVariable = "PGMILL_TEST_CHILD"

var children = map[string]func(args []string) error{}

// RegisterChild names a function for [StartChild]. Call it from init, or before [Main].
func RegisterChild(name string, run func(args []string) error) {
	if _, taken := children[name]; taken {
		panic("testenv: two children are named " + name)
	}
	children[name] = run
}

func runChildIfAsked() {
	name := os.Getenv(childVariable)
	if name == "" {
		return
	}
	if err := errors.Join(os.Unsetenv(childVariable), children[name](os.Args[1:])); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Child is a registered function running in a process of its own.
// Its methods belong on the test's goroutine.
type Child struct {
	t       testing.TB
	name    string
	process *process
	output  output
}

// StartChild runs the test binary again, as the function registered under the name.
// The child is killed when the test ends, and its output is printed if the test failed.
func StartChild(t testing.TB, name string, args ...string) *Child {
	t.Helper()
	if children[name] == nil || !suite.running {
		t.Fatalf("testenv: child %q needs RegisterChild, and Main in TestMain", name)
	}
	self, err := os.Executable()
	check(t, err)
	c := &Child{t: t, name: name}
	cmd := tethered("KILL", self, args...)
	cmd.Env = append(os.Environ(), childVariable+"="+name)
	cmd.Stdout, cmd.Stderr = &c.output, &c.output
	cmd.WaitDelay = patience
	c.process, err = startProcess(cmd)
	check(t, err)
	t.Cleanup(func() {
		c.Kill()
		// A child that is killed has no exit code to report a race with.
		if strings.Contains(c.Output(), "WARNING: DATA RACE") {
			t.Errorf("child %s has a data race", name)
		}
		if t.Failed() {
			t.Logf("output of child %s:\n%s", name, c.Output())
		}
	})
	return c
}

// Kill ends the child with SIGKILL and waits until it has gone.
func (c *Child) Kill() { c.process.stop(syscall.SIGKILL) }

// Pause freezes the child with SIGSTOP. Its connections stay open.
func (c *Child) Pause() {
	c.t.Helper()
	c.Signal(syscall.SIGSTOP)
}

// Resume lets a paused child go on.
func (c *Child) Resume() {
	c.t.Helper()
	c.Signal(syscall.SIGCONT)
}

// Signal sends the child a signal, and fails the test if the child has ended.
func (c *Child) Signal(signal os.Signal) {
	c.t.Helper()
	check(c.t, c.process.cmd.Process.Signal(signal))
}

// Wait waits up to a minute for the child to end. It returns nil if its function did.
func (c *Child) Wait() error {
	c.t.Helper()
	select {
	case <-c.process.done:
	case <-time.After(patience):
		c.t.Fatalf("child %s did not end within %s", c.name, patience)
	}
	return c.process.err
}

// WaitLine waits for the next line of output that starts with the prefix and returns the whole
// line. Earlier lines are passed over. It fails the test if the child ends first.
func (c *Child) WaitLine(prefix string) (line string) {
	c.t.Helper()
	Eventually(c.t, fmt.Sprintf("child %s to print %q", c.name, prefix), func() (found bool) {
		c.t.Helper()
		running := c.process.running()
		if line, found = c.output.next(prefix); !found && !running {
			c.t.Fatalf("child %s ended (%s) without printing %q", c.name, c.process.cmd.ProcessState, prefix)
		}
		return found
	})
	return line
}

// Output returns all that the child has written to standard output and standard error.
func (c *Child) Output() string {
	c.output.mu.Lock()
	defer c.output.mu.Unlock()
	return string(c.output.text)
}

type output struct {
	mu   sync.Mutex
	text []byte
	read int // how much of text next has passed
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.text = append(o.text, p...)
	return len(p), nil
}

func (o *output) next(prefix string) (string, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for {
		line, _, complete := bytes.Cut(o.text[o.read:], []byte("\n"))
		if !complete {
			return "", false
		}
		o.read += len(line) + 1
		if bytes.HasPrefix(line, []byte(prefix)) {
			return string(line), true
		}
	}
}
