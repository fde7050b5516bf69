// Package exampletest runs an example's main function as a user would: in a
// process of its own, with DATABASE_URL set, until Ctrl-C.
package exampletest

import (
	"os"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

const child = "example"

// Main is the body of an example's TestMain.
func Main(m *testing.M, main func()) {
	testenv.RegisterChild(child, func(args []string) error {
		if err := os.Setenv("DATABASE_URL", args[0]); err != nil {
			return err
		}
		os.Args = append([]string{child}, args[1:]...)
		main()
		return nil
	})
	testenv.Main(m)
}

// Start runs the example on the pool's database.
func Start(t *testing.T, pool *pgxpool.Pool, args ...string) *testenv.Child {
	t.Helper()
	return testenv.StartChild(t, child, append([]string{pool.Config().ConnString()}, args...)...)
}

// Stop presses Ctrl-C, and expects the example to end without an error.
func Stop(t *testing.T, example *testenv.Child) {
	t.Helper()
	example.Signal(os.Interrupt)
	require.NoError(t, example.Wait())
}

// Await waits until a query of one text column has at least n rows, and returns them.
func Await(t *testing.T, pool *pgxpool.Pool, n int, query string) (values []string) {
	t.Helper()
	testenv.Eventually(t, "rows from: "+query, func() bool {
		rows, err := pool.Query(t.Context(), query)
		require.NoError(t, err)
		values, err = pgx.CollectRows(rows, pgx.RowTo[string])
		require.NoError(t, err)
		return len(values) >= n
	})
	return values
}
