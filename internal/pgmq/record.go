package pgmq

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// pgmill's record is in a queue, since that is the one thing that every user of
// pgmq can create, and all services of a database can find. It is in the archive,
// where no reader takes it and no metric counts it.
//
// A row's message is an entry, its msg_id a hash of what the entry is about,
// and its vt when an instance last stood by it.
var recordTable = Record.archive()

// never is a time that no clean-up by age reaches, and every client can parse.
const never = `timestamptz '2999-01-01 00:00:00+00'`

type kind string

const (
	// A binding has Queue, Pattern and Native.
	kindBinding kind = "binding"
	// An owner has Queue, Service and Former.
	kindOwner kind = "owner"
	// A publication has Service, Topic and Queues.
	kindPublication kind = "publication"
)

type entry struct {
	Kind    kind   `json:"kind"`
	Queue   string `json:"queue,omitempty"`
	Pattern string `json:"pattern,omitempty"`
	// Native says that the binding was put in pgmq's own table, which from then
	// on decides whether it holds.
	Native  bool     `json:"native,omitempty"`
	Service string   `json:"service,omitempty"`
	Former  string   `json:"former,omitempty"`
	Topic   string   `json:"topic,omitempty"`
	Queues  []string `json:"queues,omitempty"`
}

// id is negative for an entry that has no bearing on routes.
func (e entry) id() int64 {
	about := []string{string(e.Kind), e.Queue, e.Pattern, e.Topic}
	if e.Kind == kindPublication {
		about[1] = e.Service
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", about))
	id := int64(binary.BigEndian.Uint64(sum[:]) >> 11) // 53 bits, which are exact in JSON.
	if e.Kind == kindPublication {
		return -id
	}
	return id
}

// put queues the statement that writes entries, which must differ. An entry that
// is there already is replaced if it meets the condition.
func put(b *pgx.Batch, entries []entry, condition string) {
	ids, texts := make([]int64, len(entries)), make([]string, len(entries))
	for i, e := range entries {
		text, _ := json.Marshal(e) // It has only strings and booleans.
		ids[i], texts[i] = e.id(), string(text)
	}
	b.Queue(`insert into `+recordTable+` as old (msg_id, message, vt, archived_at)
		select unnest($1::bigint[]), unnest($2::jsonb[]), now(), `+never+`
		on conflict (msg_id) do update set message = excluded.message, vt = excluded.vt where `+condition, ids, texts)
}

// change starts a transaction that changes bindings or the record. These take turns.
func change() *pgx.Batch {
	b := sidepool.NewBatch()
	b.Queue(`select pg_advisory_xact_lock(hashtext('pgmill.subscriptions'))`)
	return b
}

// layout says where a database's bindings are.
type layout struct {
	// native says that pgmq has its own table of bindings.
	native           bool
	record, unrouted table
}

func readLayout(ctx context.Context, db *sidepool.Pool) (layout, error) {
	var l layout
	var native table
	b := sidepool.NewBatch()
	b.Queue(`select ` + describe(`'topic_bindings'`) + `, ` + describe(queue.Literal("a_"+Record.name)) + `, ` + describe(queue.Literal("q_"+Unrouted.name))).
		QueryRow(sidepool.Into(&native, &l.record, &l.unrouted))
	if err := send(ctx, db, b); err != nil {
		return l, fmt.Errorf("pgmqpubsub: look for bindings: %w", err)
	}
	switch l.native = native.Kind != ""; {
	case l.native:
		return l, native.open(bindingsTable, "select")
	case l.record.Kind != "":
		return l, l.record.open(recordTable, "select")
	}
	return l, nil
}

func (l layout) readsRecord() bool {
	return l.record.Kind != "" && l.record.open(recordTable, "select") == nil
}

// writesRecord returns why this role cannot write the record.
func (l layout) writesRecord() error {
	if l.record.Kind == "" {
		return Record.missing()
	}
	return l.record.open(recordTable, "select", "insert", "update", "delete")
}

// openRecord is readLayout, after it has created the record if that is wanted
// and this role can.
func openRecord(ctx context.Context, db *sidepool.Pool, create bool) (layout, error) {
	l, err := readLayout(ctx, db)
	if err != nil && !errors.Is(err, ErrUnusable) || l.record.Kind != "" || !create {
		return l, err
	}
	if err := Record.run(ctx, db, ifAllowed(Record.createSQL())); err != nil {
		return l, fmt.Errorf("pgmqpubsub: create queue %q: %w", Record, err)
	}
	return readLayout(ctx, db)
}
