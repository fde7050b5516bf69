package console

import (
	"bytes"
	"html"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// site is a console of a database with the pgmq queue "orders". Its user is on-call.
type site struct {
	*Console
	t      *testing.T
	url    string
	pool   *pgxpool.Pool
	access Access
	log    bytes.Buffer
}

func newSite(t *testing.T) *site {
	t.Parallel()
	s := &site{t: t, url: testenv.URL(t), access: Write}
	s.pool = testenv.Connect(t, s.url)
	require.NoError(t, pgmill.Migrate(t.Context(), s.pool))
	s.sql(`select pgmq.create('orders')`)
	s.connect(s.pool)
	return s
}

func (s *site) connect(pool *pgxpool.Pool) {
	a, err := admin.New(s.t.Context(), pool, admin.Config{Budget: time.Minute})
	require.NoError(s.t, err)
	s.Console, err = New(a, Config{
		Authorize: func(*http.Request) User { return User{Name: "on-call", Access: s.access} },
		Logger:    slog.New(slog.NewTextHandler(&s.log, nil)),
	})
	require.NoError(s.t, err)
	s.patience = time.Hour
}

func (s *site) sql(query string, args ...any) {
	s.t.Helper()
	_, err := s.pool.Exec(s.t.Context(), query, args...)
	require.NoError(s.t, err)
}

// bury adds dead letters of one key, whose payloads are their numbers.
func (s *site) bury(first, last int, reason string) {
	s.sql(`insert into pgmq.a_orders (msg_id, vt, message, headers)
		select nextval('pgmq.q_orders_msg_id_seq'), now(), to_jsonb(n),
			jsonb_build_object('messageId', 'm-' || n, 'name', 'order-placed', 'aggregateId', 'k', 'pgmill-reason', $3::text)
		from generate_series($1::int, $2::int) as n`, first, last, reason)
}

func (s *site) count(states ...admin.State) int {
	count, err := s.admin.Count(s.t.Context(), admin.Filter{States: states})
	require.NoError(s.t, err)
	return int(count.Total)
}

func (s *site) send(method, page string, headers ...string) *httptest.ResponseRecorder {
	request := httptest.NewRequestWithContext(s.t.Context(), method, "http://localhost/ops/"+strings.TrimPrefix(page, "./"), nil)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response := httptest.NewRecorder()
	s.ServeHTTP(response, request)
	return response
}

// expect requires a status, and returns the body.
func (s *site) expect(status int, method, page string, headers ...string) string {
	s.t.Helper()
	response := s.send(method, page, headers...)
	require.Equal(s.t, status, response.Code, "%s %s\n%s", method, page, response.Body)
	return response.Body.String()
}

func (s *site) get(page string) string {
	s.t.Helper()
	return s.expect(http.StatusOK, "GET", page)
}

// post makes a change, and returns its notice.
func (s *site) post(page string) string {
	s.t.Helper()
	response := s.send("POST", page)
	require.Equal(s.t, http.StatusSeeOther, response.Code, "%s\n%s", page, response.Body)
	cookie, err := http.ParseSetCookie(response.Header().Get("Set-Cookie"))
	require.NoError(s.t, err)
	notice, err := url.QueryUnescape(cookie.Value)
	require.NoError(s.t, err)
	return notice
}

// target returns where the link or form with a label leads.
func (s *site) target(page, label string) string {
	s.t.Helper()
	label = `[^>]*>` + regexp.QuoteMeta(label) + `<`
	found := regexp.MustCompile(`href="([^"]*)"` + label + `|action="([^"]*)">\s*(?:<a .*</a>\s*)?<button` + label).FindStringSubmatch(page)
	require.NotNil(s.t, found, "nothing matches %s in\n%s", label, page)
	return html.UnescapeString(found[1] + found[2])
}
