package testenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// suite holds the servers that the tests of one package share.
var suite struct {
	mu      sync.Mutex
	running bool
	servers []io.Closer
}

// Main is the body of a TestMain. It runs the tests, stops the servers that they shared,
// fails the run if goroutines are left over, and exits. Servers start when first asked for.
func Main(m *testing.M, leakOptions ...goleak.Option) {
	runChildIfAsked()
	suite.running = true
	code := m.Run()
	err := closeShared()
	if err == nil && code == 0 {
		err = findLeaks(leakOptions)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		code = 1
	}
	os.Exit(code)
}

func closeShared() (err error) {
	suite.mu.Lock()
	defer suite.mu.Unlock()
	for _, server := range suite.servers {
		err = errors.Join(err, server.Close())
	}
	return err
}

// findLeaks gives goroutines longer to end than goleak does: pgx takes up to 15 seconds to
// give up a connection whose server has gone.
func findLeaks(options []goleak.Option) error {
	for deadline := time.Now().Add(20 * time.Second); ; {
		if err := goleak.Find(options...); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// shared returns a function that starts a server on its first call, for Main to close.
func shared[S io.Closer](start func(context.Context) (S, error)) func() (S, error) {
	return sync.OnceValues(func() (server S, err error) {
		if !suite.running {
			return server, errors.New("call testenv.Main from TestMain")
		}
		if server, err = start(context.Background()); err != nil {
			return server, err
		}
		suite.mu.Lock()
		defer suite.mu.Unlock()
		suite.servers = append(suite.servers, server)
		return server, nil
	})
}

// Eventually waits up to a minute for cond to hold, and otherwise fails the test,
// saying what it waited for.
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !cond(); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %s in vain for: %s", patience, what)
		}
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testenv: %v", err)
	}
}
