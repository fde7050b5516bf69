package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/_examples/internal/exampletest"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

type post struct{ key, name, body string }

// forward publishes one event to an endpoint that answers with the statuses in
// turn. It returns the event's id and what was posted once done holds.
func forward(t *testing.T, done func(outboxforwarder.Stats) bool, statuses ...int) (id string, posts []post) {
	var mu sync.Mutex
	endpoint := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		mu.Lock()
		defer mu.Unlock()
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(statuses[min(len(posts), len(statuses)-1)])
		posts = append(posts, post{r.Header.Get("Idempotency-Key"), r.Header.Get("Event-Name"), string(body)})
	}))
	defer endpoint.Close()

	pool := testenv.Connect(t, testenv.BareURL(t))
	example := exampletest.Start(t, pool, endpoint.URL)
	example.WaitLine("forwarding")
	require.NoError(t, pool.QueryRow(t.Context(), `select pgmill.publish('billing.invoice-paid', '{"invoice": 1}')`).Scan(&id))
	testenv.Eventually(t, "the outbox to settle", func() bool { return done(stats(t, pool)) })
	exampletest.Stop(t, example)
	mu.Lock()
	defer mu.Unlock()
	return id, posts
}

func stats(t *testing.T, pool *pgxpool.Pool) outboxforwarder.Stats {
	admin, err := outboxforwarder.NewAdmin(pool, "")
	require.NoError(t, err)
	stats, err := admin.Stats(t.Context())
	require.NoError(t, err)
	return stats
}

func TestEventIsPostedAgainUntilItIsAccepted(t *testing.T) {
	t.Parallel()
	empty := func(s outboxforwarder.Stats) bool { return s.Pending+s.Parked == 0 }
	id, posts := forward(t, empty, http.StatusServiceUnavailable, http.StatusFound, http.StatusNoContent)
	want := post{id, "billing.invoice-paid", `{"invoice": 1}`}
	assert.Equal(t, []post{want, want, want}, posts)
}

func TestRefusedEventIsParked(t *testing.T) {
	t.Parallel()
	_, posts := forward(t, func(s outboxforwarder.Stats) bool { return s.Parked == 1 }, http.StatusUnprocessableEntity)
	assert.Len(t, posts, 1)
}
