package main

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/_examples/internal/exampletest"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// buildOutside builds main.go as a user's own module, in a folder outside the
// checkout. It takes the checkout's versions of the libraries, and so downloads none.
func buildOutside(t *testing.T) (program string) {
	t.Helper()
	const library = "github.com/pgmill/pgmill"
	checkout, err := filepath.Abs("../..")
	require.NoError(t, err)
	dir := t.TempDir()
	for _, path := range []string{"main.go", "../../go.mod", "../../go.sum"} {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		text := strings.Replace(string(content), "module "+library,
			fmt.Sprintf("module example.com/shop\nrequire %s v0.0.0\nreplace %[1]s => %q", library, checkout), 1)
		require.NoError(t, os.WriteFile(filepath.Join(dir, filepath.Base(path)), []byte(text), 0o600))
	}
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", "shop")
	build.Dir, build.Env = dir, append(os.Environ(), "GOWORK=off")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return filepath.Join(dir, "shop")
}

func TestEachRunShipsItsOrderOnceOnTheTransportThatTheVariableNames(t *testing.T) {
	t.Parallel()
	program := buildOutside(t)
	for name, database := range map[string]func(testing.TB) string{
		"": testenv.URL, transport.PGMQTopics: testenv.URL, transport.SQL: testenv.BareURL, transport.Local: testenv.BareURL,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := database(t)
			pool := testenv.Connect(t, url)
			for run := 1; run <= 2; run++ {
				shop := exec.CommandContext(t.Context(), program)
				shop.Env, shop.Stderr = []string{"DATABASE_URL=" + url, "PGMILL_TRANSPORT=" + name}, t.Output()
				require.NoError(t, shop.Start())
				exampletest.Await(t, pool, 1, `select tablename::text from pg_tables where tablename = 'shipments'`)
				exampletest.Await(t, pool, run, `table shipments`)
				require.NoError(t, shop.Process.Signal(os.Interrupt))
				require.NoError(t, shop.Wait())
			}
			assert.ElementsMatch(t, exampletest.Await(t, pool, 2, `table orders`), exampletest.Await(t, pool, 2, `table shipments`))
			assert.Equal(t, []string{cmp.Or(name, transport.PGMQQueue)}, exampletest.Await(t, pool, 1, `select transport from pgmill.services`))
		})
	}
}
