package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) {
	testenv.RegisterChild("pgmill", func(args []string) error {
		os.Args = append([]string{"pgmill"}, args...)
		main()
		return nil
	})
	testenv.Main(m)
}

type outcome struct {
	code     int
	out, log string
}

func execute(ctx context.Context, keyboard io.Reader, args ...string) outcome {
	var out, log bytes.Buffer
	code := run(ctx, args, newTerminal(keyboard, &out, &log))
	return outcome{code, out.String(), log.String()}
}

// operator runs the command on one database.
type operator struct {
	t        *testing.T
	url      string
	pool     *pgxpool.Pool
	flags    []string
	keyboard io.Reader
}

func operate(t *testing.T, url string) operator {
	return operator{t: t, url: url, pool: testenv.Connect(t, url)}
}

// migrated returns the operator of a new database with pgmq and the default schema.
func migrated(t *testing.T) operator {
	o := operate(t, testenv.URL(t))
	o.ok("migrate")
	return o
}

// withConfig returns an operator who gives a config file with each command.
func (o operator) withConfig(yaml string) operator {
	path := filepath.Join(o.t.TempDir(), "pgmill.yaml")
	require.NoError(o.t, os.WriteFile(path, []byte(yaml), 0o600))
	o.flags = []string{"--config", path}
	return o
}

func (o operator) args(line string, more ...string) []string {
	return append(append(append(strings.Fields(line), more...), o.flags...), "--database-url", o.url)
}

// expect runs the words of line followed by more, and requires an exit code.
func (o operator) expect(code int, line string, more ...string) outcome {
	o.t.Helper()
	got := execute(o.t.Context(), o.keyboard, o.args(line, more...)...)
	require.Equal(o.t, code, got.code, "pgmill %s %q\n%s%s", line, more, got.out, got.log)
	return got
}

func (o operator) ok(line string, more ...string) string {
	o.t.Helper()
	return o.expect(0, line, more...).out
}

func decoded[T any](o operator, line string, more ...string) (value T) {
	o.t.Helper()
	require.NoError(o.t, json.Unmarshal([]byte(o.ok("--json "+line, more...)), &value))
	return value
}

type listResult struct {
	Entries   []entry
	Truncated bool
}

func (o operator) list(kind string, more ...string) []entry {
	o.t.Helper()
	return decoded[listResult](o, kind+" list", more...).Entries
}

func (o operator) ids(kind string, more ...string) (ids []string) {
	o.t.Helper()
	for _, e := range o.list(kind, more...) {
		ids = append(ids, e.MessageID)
	}
	return ids
}

func (o operator) sql(query string, args ...any) {
	o.t.Helper()
	_, err := o.pool.Exec(o.t.Context(), query, args...)
	require.NoError(o.t, err)
}

func (o operator) count(from string) (n int) {
	o.t.Helper()
	require.NoError(o.t, o.pool.QueryRow(o.t.Context(), `select count(*) from `+from).Scan(&n))
	return n
}

func TestHelpNeedsNoDatabase(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{"": "Exit codes", "kept discard --help": "Delete kept intents", "--version": "pgmill ", "migrate sql": "create table"} {
		got := execute(t.Context(), nil, strings.Fields(line)...)
		assert.Zero(t, got.code, line)
		assert.Contains(t, got.out, want)
	}
}

func TestWrongUsageExitsWithTwoAndSaysWhy(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	for line, want := range map[string]string{
		"statsu":                                 `did you mean "status"`,
		"dead retry":                             "--all",
		"dead discard --yes --topic=":            "--topic",
		"cancel --yes --state running":           "does not apply",
		"list --state asleep":                    "choose from",
		"list --since yesterday":                 "must be a time",
		"pause":                                  "name one queue",
		"pause shop --command charge":            "name one queue",
		"replay":                                 "--service",
		"parked discard --queue shop":            "--queue applies only",
		"prune inbox":                            "--older-than",
		"prune inbox --yes --older-than=0s":      "above zero",
		"prune inbox --yes --older-than=999999d": "duration",
		"migrate --schema a;b":                   "Schema",
		"status --config /nowhere/pgmill.yaml":   "no such file",
	} {
		assert.Contains(t, o.expect(exitUsage, line).log, want, line)
	}
	assert.Contains(t, o.withConfig("transport: local").expect(exitUsage, "forward").log, "local transport")
	assert.Contains(t, o.withConfig("servise: x").expect(exitUsage, "status").log, "did you mean service")
	o.url = ""
	assert.Contains(t, o.expect(exitUsage, "status").log, "DATABASE_URL")
}

func TestPasswordsNeverReachOutput(t *testing.T) {
	t.Parallel()
	proxy, err := testenv.StartProxy(testenv.BareURL(t))
	require.NoError(t, err)
	defer proxy.Close()
	proxy.Cut()
	_, address, _ := strings.Cut(proxy.URL(), "@")
	o := migrated(t)
	for _, args := range [][]string{
		{"status", "--database-url", "postgres://app:hunter2@" + address},
		{"status", "--database-url", "postgres://app:hunter2%zz@" + address},
		{"status", "--database-url", "postgres://app:x@hunter2@" + address},
		{"status", "--database-url", "postgres://app:12/hunter2@" + address},
		{"status", "--database-url", "host=127.0.0.1 port=" + must(url.Parse(proxy.URL())).Port() + " password=x hunter2"},
		{"status", "postgres://app:hunter2@" + address},
		{"status", "password=hunter2"},
		{"status", "--config", "postgres://app:hunter2@" + address},
		o.withConfig("transport: amqp\namqp: {url: 'amqp://app:hunter2%zz@" + address + "'}").args("status"),
	} {
		got := execute(t.Context(), nil, args...)
		assert.NotZero(t, got.code, args)
		assert.NotEmpty(t, got.log, args)
		assert.NotContains(t, got.out+got.log, "hunter2", args)
	}
	o.seed("dead", 1, "cannot dial amqp://app:hunter2@broker/")
	for _, line := range []string{"dead list", "dead show --json", "trace m1"} {
		assert.Contains(t, o.ok(line), "amqp://app:xxxxx@broker/")
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, io.ErrShortWrite }

func TestOutputThatCannotBeWrittenIsAFailure(t *testing.T) {
	t.Parallel()
	assert.Equal(t, exitFailed, run(t.Context(), []string{"migrate", "sql"}, newTerminal(nil, fullDisk{}, io.Discard)))
}

func TestEachLineOfAFailureToConnectIsPlainAndSaidOnce(t *testing.T) {
	t.Parallel()
	var log bytes.Buffer
	report(t.Context(), newTerminal(nil, io.Discard, &log), errors.New("failed to connect:\n\trefused\n\trefused"))
	assert.Equal(t, "pgmill: failed to connect:\n  refused\n", log.String())
}
