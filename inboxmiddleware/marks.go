package inboxmiddleware

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	markOneSQL  = `select {{schema}}.mark_message($1::text, $2::text, $3::text)`
	markManySQL = `select array(select {{schema}}.mark_messages($1::text, $2::text, $3::text[]))`

	marksSQL = `
		select consumer, service, applied_at from {{schema}}.inbox, unnest(coalesce(services, '{""}')) as service
		where message_id = $1::text order by applied_at, consumer, service`

	// leaveSQL takes service $1 off the rows that it shares, if they are $2 microseconds old.
	leaveSQL = `
		update {{schema}}.inbox set services = array_remove(services, $1::text)
		where ctid = any(array(
			select ctid from {{schema}}.inbox
			where applied_at < now() - $2::bigint * interval '1 microsecond' and $1::text = any(services) and cardinality(services) > 1
			order by applied_at limit 5000 for update skip locked))`
)

// Together these stay well inside a btree entry.
const (
	maxID   = 512
	maxName = 255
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

// mark returns the statement that marks jobs. It sets fresh to those that had no
// mark, and gives the others the result errRepeat.
func (c *consumer) mark(jobs []*job, fresh *[]*job) *pgx.QueuedQuery {
	service := jobs[0].origin.Service
	if len(jobs) == 1 {
		q := &pgx.QueuedQuery{SQL: c.inbox.markOne, Arguments: []any{c.name, service, jobs[0].id}}
		q.QueryRow(func(row pgx.Row) error {
			var marked bool
			err := row.Scan(&marked)
			*fresh = sift(jobs, func(*job) bool { return !marked })
			return err
		})
		return q
	}
	ids := make([]string, len(jobs))
	for i, j := range jobs {
		ids[i] = j.id
	}
	q := &pgx.QueuedQuery{SQL: c.inbox.markMany, Arguments: []any{c.name, service, ids}}
	q.QueryRow(func(row pgx.Row) error {
		var repeats []string
		err := row.Scan(&repeats)
		*fresh = sift(jobs, func(j *job) bool { return slices.Contains(repeats, j.id) })
		return err
	})
	return q
}

func sift(jobs []*job, isRepeat func(*job) bool) (fresh []*job) {
	for _, j := range jobs {
		if isRepeat(j) {
			j.err = errRepeat
		} else {
			fresh = append(fresh, j)
		}
	}
	return fresh
}

// Mark records that a consumer has applied a message.
type Mark struct {
	Consumer string
	// Service is empty if the mark counts for every service.
	Service string
	// AppliedAt is when the transaction that applied it began. Where services have
	// a consumer of the same name, it is the latest of their times.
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
// and returns how many it deleted. With Config.Service set, it leaves those of
// other services. Any number of instances may prune at once.
func (in *Inbox) Prune(ctx context.Context, age time.Duration) (int64, error) {
	if age <= 0 {
		return 0, failure.Config("age", "%v would delete the marks of messages that are not yet acked", age)
	}
	service, own := storedID(in.config.Service), `true`
	if service != "" {
		own = `(services is null or services = array[` + queue.Literal(service) + `])`
	}
	deleted, err := prune.Rows(ctx, in.side, in.schema.SQL("{{schema}}.inbox"), "applied_at", own, age)
	for before := int64(-1); service != "" && err == nil && deleted > before; {
		before = deleted
		b := sidepool.NewBatch()
		b.Queue(in.schema.SQL(leaveSQL), service, age.Microseconds()).Exec(sidepool.Affected(&deleted))
		err = in.side.Send(sidepool.WithPolicies(ctx), b)
	}
	if err != nil {
		return deleted, fmt.Errorf("inboxmiddleware: prune: %w", err)
	}
	return deleted, nil
}
