package outboxforwarder

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
)

// Stock names the watermill-sql tables that Watermill's own forwarder reads.
type Stock struct {
	// Topic is its ForwarderTopic. The default is "forwarder_topic".
	Topic string
	// MessagesTable and OffsetsTable are for names that are not the defaults of
	// that topic. They are written as in SQL, like `app."Events"`.
	MessagesTable, OffsetsTable string
}

// Adopt takes over from Watermill's own forwarder, which may still be running.
// In one transaction it moves the rows that were not yet forwarded into the
// outbox, in order, and adds a trigger that sends later rows the same way. It
// returns how many it moved.
//
// Call it before anything publishes to the outbox directly, as the owner of the
// old tables. Calling it again does no harm. It gives up, having changed
// nothing, if it waits more than five seconds for a lock.
func (a *Admin) Adopt(ctx context.Context, stock Stock) (moved int64, err error) {
	topic := cmp.Or(stock.Topic, "forwarder_topic")
	messages := cmp.Or(stock.MessagesTable, pgx.Identifier{"watermill_" + topic}.Sanitize())
	offsets := cmp.Or(stock.OffsetsTable, pgx.Identifier{"watermill_offsets_" + topic}.Sanitize())

	err = pgx.BeginTxFunc(ctx, a.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, resolveStockSQL, messages, offsets).Scan(&messages, &offsets, nil); err != nil {
			return err
		}
		names := strings.NewReplacer("{{messages}}", messages, "{{offsets}}", offsets)
		groups, err := tx.Exec(ctx, names.Replace(holdOffsetsSQL))
		if err != nil {
			return err
		}
		if n := groups.RowsAffected(); n > 1 {
			return failure.Config("Stock", "%s has %d consumer groups, and none would get any more rows; delete all but the forwarder's", offsets, n)
		}
		if _, err := tx.Exec(ctx, names.Replace(a.schema.SQL(redirectSQL))); err != nil {
			return err
		}
		return tx.QueryRow(ctx, names.Replace(moveSQL)).Scan(&moved)
	})
	if err != nil {
		return 0, fmt.Errorf("outboxforwarder: adopt %.100q: %w", messages, err)
	}
	return moved, nil
}

const (
	// The server quotes the names. Writers queue behind a lock that is waited
	// for, so the wait is bounded.
	resolveStockSQL = `select $1::text::regclass::text, $2::text::regclass::text, set_config('lock_timeout', '5s', true)`

	// This waits for the old forwarder's batch. Being an update, it also makes a
	// batch that waits for it start over, rather than read rows that have moved.
	holdOffsetsSQL = `update {{offsets}} set offset_acked = offset_acked`

	// Creating the trigger waits for open writers, and keeps out new ones until
	// the commit. The function runs as its owner, so old writers need no new grant.
	redirectSQL = `create or replace function {{schema}}.redirect_stock_row() returns trigger
	language plpgsql security definer set search_path = pg_catalog, pg_temp
	as $$
	declare
		body     text := new.payload::text;
		envelope jsonb;
	begin
		if pg_typeof(new.payload) = 'bytea'::regtype then
			body := convert_from(body::bytea, 'UTF8');
		end if;
		-- jsonb cannot hold NUL.
		envelope := replace(replace(body, E'\\\\', E'\\u005c'), E'\\u0000', E'\\ufffd');
		if coalesce(envelope->>'destination_topic', '') = '' then
			raise invalid_parameter_value using
				message = format('pgmill: offset %s of %s is not a forwarder''s envelope', new."offset", tg_table_name);
		end if;
		insert into {{schema}}.outbox (topic, headers, payload) values (
			envelope->>'destination_topic',
			coalesce(nullif(envelope->'metadata', 'null'), '{}')
				|| jsonb_strip_nulls(jsonb_build_object('messageId', nullif(envelope->>'uuid', ''))),
			decode(coalesce(envelope->>'payload', ''), 'base64'));
		return null;
	end
	$$;
	revoke all on function {{schema}}.redirect_stock_row() from public;
	create or replace trigger pgmill_redirect before insert on {{messages}}
		for each row execute function {{schema}}.redirect_stock_row()`

	// The rows are inserted again, for the trigger to redirect.
	moveSQL = `with moved as (
			delete from {{messages}} as m where not exists (
				select from {{offsets}} as o
				where (m.transaction_id, m."offset") <= (o.last_processed_transaction_id, o.offset_acked))
			returning m.*),
		redirected as (insert into {{messages}} select * from moved order by "offset")
		select count(*) from moved`
)
