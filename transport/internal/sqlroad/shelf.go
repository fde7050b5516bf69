package sqlroad

import (
	"cmp"
	"context"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/aside"
)

// shelf refers to entries by their offset in the log.
type shelf struct {
	*Road
	queries shelfQueries
}

func (s shelf) Count(ctx context.Context) (count int, err error) {
	err = s.pool.QueryRow(ctx, s.schema.SQL(`select count(*)`+s.queries.rows), s.service).Scan(&count)
	return count, err
}

func (s shelf) List(ctx context.Context, limit int) ([]aside.Entry, error) {
	query := `select "offset"::text as ref, uuid, topic, created_at, coalesce(metadata::text, ''), payload, ` + s.queries.details +
		s.queries.rows + ` order by created_at, "offset" limit $2::bigint`
	rows, _ := s.pool.Query(ctx, s.schema.SQL(query), s.service, max(limit, 0))
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (e aside.Entry, err error) {
		var uuid, headers string
		err = row.Scan(&e.Ref, &uuid, &e.Topic, &e.At, &headers, &e.Payload, &e.Attempts, &e.Reason)
		e.MessageID, e.Metadata = decode(uuid, headers)
		return e, err
	})
}

func (s shelf) Resend(ctx context.Context, selection aside.Selection) (int, error) {
	if s.queries.resend == "" {
		return 0, nil
	}
	return s.change(ctx, s.queries.resend, selection)
}

func (s shelf) Discard(ctx context.Context, selection aside.Selection) (int, error) {
	return s.change(ctx, `delete`+s.queries.rows+chosen, selection)
}

func (s shelf) change(ctx context.Context, query string, selection aside.Selection) (int, error) {
	offsets, some, err := selection.Numbers()
	if !some {
		return 0, err
	}
	tag, err := s.pool.Exec(ctx, s.schema.SQL(query), s.service, selection.All, offsets)
	return int(tag.RowsAffected()), err
}

// decode reads a row's id and headers, whoever wrote them.
func decode(uuid, headers string) (string, message.Metadata) {
	md, _ := wire.DecodeHeaders(headers)
	return cmp.Or(md[wire.MessageID], uuid), md
}
