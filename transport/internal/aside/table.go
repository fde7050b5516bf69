package aside

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/wire"
)

// Table is a Shelf of the rows of a table.
type Table struct {
	Pool *pgxpool.Pool
	// From is a from clause with a where clause, and ID its rising bigint column.
	From, ID string
	// Columns are a fallback id, the topic, the time, the headers, the payload and the reason.
	Columns string
	// Route sends on what can be sent, and is given the condition for the chosen
	// rows with its arguments. It is nil if rows need no sending.
	Route func(ctx context.Context, chosen string, args ...any) error
}

// Count implements Shelf.
func (t Table) Count(ctx context.Context) (int, error) { return t.count(ctx, "") }

func (t Table) count(ctx context.Context, chosen string, args ...any) (count int, err error) {
	err = t.Pool.QueryRow(ctx, `select count(*)`+t.From+chosen, args...).Scan(&count)
	return count, err
}

// List implements Shelf.
func (t Table) List(ctx context.Context, limit int) ([]Entry, error) {
	rows, _ := t.Pool.Query(ctx, `select `+t.ID+`::text as ref, `+t.Columns+t.From+` order by `+t.ID+` limit $1::bigint`, max(limit, 0))
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (e Entry, err error) {
		var headers string
		err = row.Scan(&e.Ref, &e.MessageID, &e.Topic, &e.At, &headers, &e.Payload, &e.Reason)
		e.Metadata, _ = wire.DecodeHeaders(headers)
		e.MessageID = cmp.Or(e.Metadata[wire.MessageID], e.MessageID)
		return e, err
	})
}

func (t Table) chosen() string { return ` and ($1::bool or ` + t.ID + ` = any($2::bigint[]))` }

// Resend implements Shelf.
func (t Table) Resend(ctx context.Context, selection Selection) (int, error) {
	ids, some, err := selection.Numbers()
	if !some || t.Route == nil {
		return 0, err
	}
	before, err := t.count(ctx, t.chosen(), selection.All, ids)
	if err == nil {
		err = t.Route(ctx, t.chosen(), selection.All, ids)
	}
	if err != nil {
		return 0, err
	}
	after, err := t.count(ctx, t.chosen(), selection.All, ids)
	return max(before-after, 0), err
}

// Discard implements Shelf.
func (t Table) Discard(ctx context.Context, selection Selection) (int, error) {
	ids, some, err := selection.Numbers()
	if !some {
		return 0, err
	}
	tag, err := t.Pool.Exec(ctx, `delete`+t.From+t.chosen(), selection.All, ids)
	return int(tag.RowsAffected()), err
}
