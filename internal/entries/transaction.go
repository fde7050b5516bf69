package entries

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// The settings go with the begin, because even preparing a statement waits for a
// locked table. They leave the planner nothing but indexes. Positions have times
// as text, which only the ISO style writes without a slash.
const (
	settings = sidepool.Settings + `, ` + sidepool.ObeyPolicies + `; set local datestyle = iso; set local idle_in_transaction_session_timeout = '1min'; `
	lookSQL  = `begin isolation level read committed, read only; ` + settings + `set local lock_timeout = '250ms'; set local statement_timeout = '20s'`
	writeSQL = `begin isolation level read committed; ` + settings + `set local lock_timeout = '2s'; set local statement_timeout = '2min'`
)

// look runs read in a transaction that hardly waits for a lock. It uses the caller's
// pool, and leaves pgmill's own connections to acks and renewals.
func (s *Set) look(ctx context.Context, read func(pgx.Tx) error) error {
	return s.transact(ctx, lookSQL, read)
}

func (s *Set) transact(ctx context.Context, begin string, run func(pgx.Tx) error) error {
	begun := false
	err := pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) error {
		begun = true
		return run(tx)
	})
	if err != nil && !begun {
		return beginError{err}
	}
	return sidepool.Heal(s.pool, err)
}

// Select returns the rows of a short query, each as a struct with a field for each column.
func Select[T any](ctx context.Context, s *Set, query string, args ...any) (found []T, err error) {
	err = s.look(ctx, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, query, args...)
		found, err = pgx.CollectRows(rows, pgx.RowToStructByPos[T])
		return err
	})
	return found, err
}

// FromEach is Select in each schema, whose name the query has as {{name}}. It adds
// to errs the error of a schema that cannot be read.
func FromEach[T any](ctx context.Context, s *Set, errs *[]error, query string, args ...any) (all []T, err error) {
	for _, in := range s.Schemas {
		found, err := Select[T](ctx, s, named(in, query), args...)
		if isGeneral(ctx, err) {
			return nil, err
		} else if err != nil {
			*errs = append(*errs, partError{schema: in.String(), error: fmt.Errorf("schema %s: %w", in, err)})
		}
		all = append(all, found...)
	}
	return all, nil
}

func named(in schema.Schema, query string) string {
	return in.SQL(strings.ReplaceAll(query, "{{name}}", queue.Literal(in.String())+`::text`))
}

// InEach runs a statement in each chosen schema, and returns how many rows it changed.
func (s *Set) InEach(ctx context.Context, chosen func(schemaName string) bool, query string, args ...any) (changed int64, err error) {
	err = s.transact(ctx, writeSQL, func(tx pgx.Tx) error {
		for _, in := range s.Schemas {
			if !chosen(in.String()) {
				continue
			}
			tag, err := tx.Exec(ctx, in.SQL(query), args...)
			if changed += tag.RowsAffected(); err != nil {
				return fmt.Errorf("schema %s: %w", in, err)
			}
		}
		return nil
	})
	return changed, err
}

// Now returns the database's time.
func (s *Set) Now(ctx context.Context) (now time.Time, err error) {
	err = s.pool.QueryRow(ctx, `select clock_timestamp()`).Scan(&now)
	return now, err
}
