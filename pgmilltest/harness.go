package pgmilltest

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/standin"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// Harness is a real service that shares nothing with any other. Register its
// handlers, and the first [Harness.RunUntilIdle] or [Harness.Advance] starts it,
// as does awaiting a result. Call the first two from the test's own goroutine.
type Harness struct {
	*service.Service
	// Patience is how long the service may stay busy before the test fails. It starts as a minute.
	Patience time.Duration

	t         testing.TB
	pool      *pgxpool.Pool
	contracts *envelopemarshal.Marshaler
	schema    schema.Schema
	name      string
	keyHeader string
	test      standin.Test

	start   sync.Once
	stopped chan struct{} // Closed once Run has returned runErr.
	runErr  error

	reported map[Failure]bool

	mu     sync.Mutex // Guards the fields below.
	mark   string     // The last that came back.
	told   int        // How many events the OnEveryReplica handlers have had.
	missed []Failure
}

// New is service.New for a test. Whatever config and the environment say, the
// service gets a new schema and the local transport, with no other destination or
// source. It logs to the test. When the test ends it stops, and the schema is dropped.
func New(t testing.TB, pool *pgxpool.Pool, contracts *envelopemarshal.Marshaler, config transport.Config, opts ...service.Option) *Harness {
	t.Helper()
	if pool == nil {
		t.Fatal("pgmilltest: the pool is nil; a Recorder needs none")
	}
	name := newSchemaName()
	h := &Harness{Patience: time.Minute, t: t, pool: pool, contracts: contracts, stopped: make(chan struct{}), reported: map[Failure]bool{}}
	var err error
	h.schema, err = schema.Parse(name)
	check(t, err)
	dropAfter(t, pool, name)
	check(t, pgmill.Migrate(t.Context(), pool, name))

	if !config.Consumer.Unordered {
		h.keyHeader = cmp.Or(config.Consumer.KeyHeader, wire.AggregateID)
	}
	config = isolated(config, name)
	h.name, h.test.Start, h.test.Told = config.Service, h.run, h.tell
	logger := service.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil)))
	h.Service, err = service.New(standin.With(t.Context(), &h.test), pool, contracts, config, append([]service.Option{logger}, opts...)...)
	check(t, err)
	t.Cleanup(func() {
		if err := h.Close(); err != nil {
			t.Errorf("pgmilltest: stop the service: %v", err)
		}
	})
	return h
}

// isolated keeps the settings that handlers can notice.
func isolated(given transport.Config, schema string) transport.Config {
	c := transport.Config{
		Service: cmp.Or(given.Service, "test"), Transport: transport.Local,
		Consumer: given.Consumer, Outbox: given.Outbox, Inbox: given.Inbox, Intents: given.Intents,
	}
	c.Consumer.Schema, c.Outbox.Schema, c.Inbox.Schema, c.Intents.Schema = schema, schema, schema, schema
	c.Inbox.Outbox, c.Intents.Outbox, c.Intents.Transport = nil, nil, nil
	c.Forwarder.Retention = 24 * time.Hour // For Published.
	return c
}

// Schema returns the name of the schema that holds the service's tables.
func (h *Harness) Schema() string { return h.schema.String() }

func (h *Harness) run() {
	h.start.Do(func() {
		go func() {
			defer close(h.stopped)
			h.runErr = h.Run(context.Background())
		}()
	})
}

func (h *Harness) tell(topic, id string, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if topic == standin.MarkTopic {
		h.mark = id
		return
	}
	if h.told++; err != nil {
		h.missed = append(h.missed, Failure{Name: topic, ID: id, Handler: "OnEveryReplica", State: Missed, Reason: err.Error()})
	}
}

// failures joins those that still wait, and those set aside that are new to the test.
func (h *Harness) failures() error {
	h.t.Helper()
	rows, _ := h.pool.Query(h.t.Context(), h.schema.SQL(failuresSQL))
	found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Failure])
	check(h.t, err)
	for i := range found {
		// The service puts its name before the ids that it is given for commands.
		found[i].ID = strings.TrimPrefix(found[i].ID, h.name+"/")
	}
	h.mu.Lock()
	found = append(found, h.missed...)
	h.mu.Unlock()
	var errs []error
	for _, f := range found {
		if !h.reported[f] {
			errs = append(errs, &f)
		}
		h.reported[f] = f.State != Retrying && f.State != Unhandled
	}
	return errors.Join(errs...)
}

func (h *Harness) records(act) (testing.TB, *envelopemarshal.Marshaler, []*record) {
	h.awaitIdle()
	rows, _ := h.pool.Query(h.t.Context(), h.schema.SQL(publishedSQL))
	all, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (*record, error) {
		var headers string
		var payload []byte
		err := row.Scan(&headers, &payload)
		msg := message.NewMessage("", payload)
		msg.Metadata, _ = wire.DecodeHeaders(headers)
		return &record{msg: msg}, err
	})
	check(h.t, err)
	return h.t, h.contracts, all
}
