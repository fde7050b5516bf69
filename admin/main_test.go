package admin_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// world is a database with an Admin.
type world struct {
	*tt.World
	*admin.Admin
}

func newWorld(t *testing.T, name string) world {
	t.Parallel()
	w := tt.NewWorld(t, tt.Subject{Transport: name})
	return world{w, must(admin.New(t.Context(), w.Pool, admin.Config{}))}
}

// onBothQueues runs test on a pgmq queue and on the plain table.
func onBothQueues(t *testing.T, test func(*testing.T, world)) {
	t.Parallel()
	for _, name := range []string{transport.PGMQQueue, transport.SQL} {
		t.Run(name, func(t *testing.T) { test(t, newWorld(t, name)) })
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func in(states ...admin.State) admin.Filter { return admin.Filter{States: states} }

func (w world) all(f admin.Filter) (found []admin.Entry) {
	w.T.Helper()
	for e, err := range w.All(w.T.Context(), f) {
		require.NoError(w.T, err)
		found = append(found, e)
	}
	return found
}

func idsOf(found []admin.Entry) (ids []string) {
	for _, e := range found {
		ids = append(ids, e.MessageID)
	}
	return ids
}

// states returns the state of each message that matches.
func (w world) states(f admin.Filter) map[string]admin.State {
	states := map[string]admin.State{}
	for _, e := range w.all(f) {
		states[e.MessageID] = e.State
	}
	return states
}

// await waits until the messages that are not done are in these states.
func (w world) await(want map[string]admin.State) {
	w.T.Helper()
	require.EventuallyWithT(w.T, func(c *assert.CollectT) { assert.Equal(c, want, w.states(admin.Filter{})) }, tt.Patience, 200*time.Millisecond)
}

func (w world) one(id string) admin.Entry {
	w.T.Helper()
	found := w.all(admin.Filter{MessageID: id})
	require.Len(w.T, found, 1)
	return found[0]
}

func (w world) apply(v admin.Verb, f admin.Filter) admin.Result {
	w.T.Helper()
	result, err := w.Apply(w.T.Context(), v, f, nil)
	require.NoError(w.T, err)
	return result
}

func (w world) problems(kind admin.ProblemKind) (found []admin.Problem) {
	for _, p := range must(w.Overview(w.T.Context(), admin.Filter{})).Problems {
		if p.Kind == kind {
			found = append(found, p)
		}
	}
	return found
}
