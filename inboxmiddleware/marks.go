package inboxmiddleware

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// A conflict waits for the transaction that wrote the mark, and writes nothing.
	markOneSQL = `insert into {{schema}}.inbox (consumer, message_id) values ($1::text, $2::text) on conflict do nothing`

	// markManySQL returns the ids that were marked already. Every group takes
	// its marks in one order, so two that overlap cannot deadlock.
	markManySQL = `
		with marked as (
			insert into {{schema}}.inbox (consumer, message_id)
			select $1::text, id from unnest($2::text[]) as id order by id collate "C"
			on conflict do nothing
			returning message_id)
		select unnest($2::text[]) except select message_id from marked`

	marksSQL = `select consumer, applied_at from {{schema}}.inbox where message_id = $1::text order by applied_at, consumer`
)

// Together these stay well inside a btree entry.
const (
	maxID       = 512
	maxConsumer = 255
)

const hashPrefix = "sha256:"

// storedID returns the form in which the table holds an id. An id that looks
// like a hash is hashed too, so no plain id can pass for another's hash.
func storedID(id string) string {
	if len(id) <= maxID && wire.IsText(id) && !strings.HasPrefix(id, hashPrefix) {
		return id
	}
	sum := sha256.Sum256([]byte(id))
	return hashPrefix + hex.EncodeToString(sum[:])
}

// Mark records that a consumer has applied a message.
type Mark struct {
	Consumer string
	// AppliedAt is when the transaction that applied it began.
	AppliedAt time.Time
}

// Marks returns the marks of one message id, oldest first.
func (in *Inbox) Marks(ctx context.Context, messageID string) ([]Mark, error) {
	var marks []Mark
	b := sidepool.NewBatch()
	b.Queue(in.schema.SQL(marksSQL), storedID(messageID)).Query(func(rows pgx.Rows) (err error) {
		marks, err = pgx.CollectRows(rows, pgx.RowToStructByPos[Mark])
		return err
	})
	if err := in.side.Send(ctx, b); err != nil {
		return nil, fmt.Errorf("inboxmiddleware: read marks: %w", err)
	}
	return marks, nil
}

// Prune deletes, in batches, every consumer's marks that are older than age,
// and returns how many it deleted. Any number of instances may prune at once.
func (in *Inbox) Prune(ctx context.Context, age time.Duration) (int64, error) {
	if age <= 0 {
		return 0, failure.Config("age", "%v would delete the marks of messages that are not yet acked", age)
	}
	deleted, err := prune.Rows(ctx, in.side, in.schema.SQL("{{schema}}.inbox"), "applied_at", "true", age)
	if err != nil {
		return deleted, fmt.Errorf("inboxmiddleware: prune: %w", err)
	}
	return deleted, nil
}
