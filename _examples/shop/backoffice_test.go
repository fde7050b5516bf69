package main

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestBackOfficeIsOnlyForThisMachine(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, pgmill.Migrate(t.Context(), pool))
	_, err := pool.Exec(t.Context(), provider.Tables)
	require.NoError(t, err)
	cards, err := provider.Open(t.Context(), pool.Config())
	require.NoError(t, err)
	defer cards.Close()
	mux := http.NewServeMux()
	require.NoError(t, mountBackOffice(t.Context(), mux, pool, cards))

	for _, c := range []struct {
		client, host string
		status       int
	}{
		{"127.0.0.1:5000", "127.0.0.1:8080", http.StatusOK},
		{"[::1]:5000", "localhost", http.StatusOK},
		{"192.0.2.1:5000", "localhost", http.StatusForbidden},
		{"127.0.0.1:5000", "shop.example", http.StatusForbidden},
	} {
		for path, method := range map[string]string{"/console/": http.MethodGet, "/suspension": http.MethodPut} {
			r, w := httptest.NewRequestWithContext(t.Context(), method, path, nil), httptest.NewRecorder()
			r.RemoteAddr, r.Host = c.client, c.host
			mux.ServeHTTP(w, r)
			assert.Equal(t, c.status, w.Code, "%s %v", path, c)
		}
	}
}
