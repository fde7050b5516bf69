package main

import (
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/_examples/shop/demo"
	"github.com/pgmill/pgmill/internal/testenv"
)

// The demo starts its services by running its own program again, which here is the test binary.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "-attached") {
		main()
		return
	}
	// A service that is going to be killed has no exit code to report a race with.
	if err := os.Setenv("GORACE", "halt_on_error=1 atexit_sleep_ms=0"); err != nil {
		panic(err)
	}
	testenv.Main(m)
}

// report collects what a shop prints.
type report struct {
	mu   sync.Mutex
	text strings.Builder
}

func (r *report) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.Write(p)
}

func (r *report) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.String()
}

// open starts a shop for the length of the test.
func open(t *testing.T, transport string) (*demo.Shop, *report) {
	t.Helper()
	out := &report{}
	shop, err := demo.Start(t.Context(), demo.Options{Transport: transport, Console: true, Out: out})
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, shop.Close())
		if t.Failed() {
			t.Log(out)
		}
	})
	return shop, out
}
