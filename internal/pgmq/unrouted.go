package pgmq

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// hCopied names a queue that has an unrouted message already.
	hCopied = wire.OwnPrefix + "copied-to"

	routingKey = `headers->>'` + hRoutingKey + `'`

	// moveLimit is how many unrouted messages one transaction moves.
	moveLimit = 2000
)

// AsUnrouted returns rows in the form that they wait in for their topic's first
// binding. copied is a queue that gets them now, or the zero Queue.
func AsUnrouted(rows []Row, topic string, copied Queue) []Row {
	own := map[string]string{hTopic: failure.Storable(topic), hRoutingKey: RoutingKey(topic)}
	if copied.name != "" {
		own[hCopied] = copied.name
	}
	object, _ := json.Marshal(own) // It has only strings.
	alone, first := string(object), string(object[:len(object)-1])+","
	rows = slices.Clone(rows)
	for i, row := range rows {
		if rows[i].Headers = alone; len(row.Headers) > len("{}") {
			rows[i].Headers = first + row.Headers[1:]
		}
	}
	return rows
}

// keysSQL returns the routing keys in Unrouted as a JSON array, with one index
// lookup for each.
var keysSQL = `with recursive keys (key) as (
		select min(` + routingKey + `) from ` + Unrouted.Table() + `
		union all
		select (select min(` + routingKey + `) from ` + Unrouted.Table() + ` where ` + routingKey + ` > key) from keys where key is not null)
	select coalesce(json_agg(key), '[]')::text from keys where key is not null`

// movable returns the keys, in a result of keysSQL, that are bound and that this
// role can route. If it cannot route one, the error says why.
func (r *Routes) movable(result string) (keys []string, err error) {
	_ = json.Unmarshal([]byte(result), &keys) // Postgres wrote it.
	keys = slices.DeleteFunc(keys, func(key string) bool {
		queues := r.Match(key)
		if i := slices.IndexFunc(queues, func(q Queue) bool { return r.closed[q] }); i >= 0 {
			err = unusable("messages wait for queue %q, which has no table or does not let this role insert", queues[i])
			return true
		}
		return len(queues) == 0
	})
	return keys, err
}

// WaitingIn reports whether tx sees unrouted messages that are bound by now.
func (r *Routes) WaitingIn(ctx context.Context, tx *txctx.Tx) (bool, error) {
	var result string
	err := tx.QueryRow(ctx, keysSQL).Scan(&result)
	keys, _ := r.movable(result)
	return len(keys) > 0, err
}

// Writer is an open transaction.
type Writer struct {
	Transaction string
	Process     int64
}

// CanMove reports whether Unrouted exists, and this role can take messages from it.
func (r *Routes) CanMove() bool {
	return r.layout.unrouted.Kind != "" && r.layout.unrouted.open("", "select", "delete") == nil
}

// UnroutedWriters returns the transactions that may commit unrouted messages.
func UnroutedWriters(ctx context.Context, db *sidepool.Pool) (writers []Writer, err error) {
	b := sidepool.NewBatch()
	b.Queue(`select virtualtransaction, coalesce(pid, 0) from pg_catalog.pg_locks
		where relation = to_regclass($1::text) and mode = 'RowExclusiveLock'
			and database = (select oid from pg_catalog.pg_database where datname = current_database())`, Unrouted.Table(),
	).Query(func(rows pgx.Rows) (err error) {
		writers, err = pgx.CollectRows(rows, pgx.RowToStructByPos[Writer])
		return err
	})
	err = send(ctx, db, b)
	return writers, err
}

// MoveUnrouted sends on, in order, the unrouted messages that are bound by now,
// and returns how many. If ids is not nil, it looks only at those.
func MoveUnrouted(ctx context.Context, db *sidepool.Pool, ids []int64) (int64, error) {
	r, err := ReadRoutes(ctx, db)
	if err != nil {
		return 0, err
	}
	return r.MoveUnrouted(ctx, db, ids)
}

// MoveUnrouted is the function of that name, by these routes.
func (r *Routes) MoveUnrouted(ctx context.Context, db *sidepool.Pool, ids []int64) (total int64, err error) {
	if r.layout.unrouted.Kind == "" {
		return 0, nil
	}
	result, err := texts(ctx, db, keysSQL)
	if err != nil {
		return 0, err
	}
	keys, left := r.movable(result[0])
	if len(keys) == 0 {
		return 0, left
	}
	move := r.moveStatement(keys, ids)
	for moved := int64(moveLimit); moved == moveLimit && err == nil; {
		// Movers take turns, and each starts at the oldest message.
		b := sidepool.NewBatch()
		b.Queue(`select pg_advisory_xact_lock(hashtext('pgmill.unrouted'))`)
		b.Queue(move.SQL, move.Args...).QueryRow(sidepool.Into(&moved))
		if err = send(ctx, db, b); err == nil {
			total += moved
		}
	}
	return total, cmp.Or(err, left)
}

func (r *Routes) moveStatement(keys []string, ids []int64) Statement {
	keysOf := map[Queue][]string{}
	for _, key := range keys {
		for _, q := range r.Match(key) {
			keysOf[q] = append(keysOf[q], key)
		}
	}
	var sql strings.Builder
	fmt.Fprintf(&sql, `with moved as (
		delete from %[1]s where msg_id = any(array(
			select msg_id from unnest($1::text[]) as key, lateral (
				select msg_id from %[1]s where %[2]s = key and ($2::bigint[] is null or msg_id = any($2::bigint[])) order by msg_id limit %[3]d
			) as oldest order by msg_id limit %[3]d))
		returning msg_id, vt, message, headers)`, Unrouted.Table(), routingKey, moveLimit)
	args := []any{keys, ids}
	for q, keys := range keysOf {
		args = append(args, keys, q.name)
		fmt.Fprintf(&sql, `, sent_%[1]d as (
			insert into %[3]s (vt, message, headers)
			select greatest(vt, now()), message, headers - array['%[4]s', '%[5]s'] from moved
			where headers->>'%[4]s' = any($%[1]d::text[]) and headers->>'%[5]s' is distinct from $%[2]d::text order by msg_id)`,
			len(args)-1, len(args), q.Table(), hRoutingKey, hCopied)
	}
	return Statement{sql.String() + ` select count(*) from moved`, args}
}

// Sweep moves unrouted messages on until ctx ends. Binding moves those that are
// committed; this is for the ones that commit later, and for bindings that other
// clients make. It also hands bindings over to a pgmq that has got topics.
func Sweep(ctx context.Context, db *sidepool.Pool, logger watermill.LoggerAdapter) {
	outage := retry.Outage{Logger: logger, What: "move unrouted messages to their subscribers"}
	// A queue that was made by hand lacks the index, and one that was restored its
	// row in pgmq.meta. Both are only tried, since sweeps work without them.
	_ = Unrouted.run(sidepool.WithLockTimeout(ctx, 20*time.Millisecond), db,
		ifAllowed(Unrouted.listSQL()+Record.listSQL())+`if not `+absent(Unrouted.Table())+` then `+ifAllowed(Unrouted.indexSQL())+` end if;`)
	var routes *Routes
	for wait := 50 * time.Millisecond; retry.Sleep(ctx, wait); wait = min(2*wait, 4*time.Second) {
		var err error
		if routes, err = sweep(ctx, db, routes); err == nil {
			outage.Over()
		} else if ctx.Err() == nil {
			outage.Failed(err)
		}
	}
}

// sweep takes and returns the routes as last read, or nil.
func sweep(ctx context.Context, db *sidepool.Pool, r *Routes) (_ *Routes, err error) {
	current := false
	if r != nil && len(r.closed) == 0 {
		current, err = r.Current(ctx, db)
	}
	if err == nil && !current {
		if r, err = ReadRoutes(ctx, db); err == nil {
			err = r.handOver(ctx, db)
		}
	}
	if err == nil && !slices.Contains(r.layout.unrouted.Denied, "select") {
		_, err = r.MoveUnrouted(ctx, db, nil)
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}
