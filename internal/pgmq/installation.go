package pgmq

import (
	"context"
	"errors"
	"fmt"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Errors that package pgmqpubsub exports.
var (
	ErrNotInstalled = errors.New("pgmqpubsub: pgmq is not installed")
	ErrTooOld       = errors.New("pgmqpubsub: pgmq is too old")
	ErrUnusable     = errors.New("pgmqpubsub: cannot work with the queue")
	ErrQueueMissing = errors.New("pgmqpubsub: queue does not exist")
	ErrQueueTaken   = errors.New("pgmqpubsub: another service reads the queue")
)

// Installation is what a database has of pgmq.
type Installation struct {
	Database string
	// Address tells the database from those of other servers too.
	Address string
	// Version is empty for a SQL-only install, which records none.
	Version            string
	Installed, Headers bool
	// Topics says that pgmq has topics of its own, which its other clients can use.
	Topics bool
}

// Inspect looks for pgmq's functions, which both kinds of install have.
func Inspect(ctx context.Context, db *sidepool.Pool) (Installation, error) {
	var in Installation
	b := sidepool.NewBatch()
	b.Queue(`select current_database()::text, case when has_function_privilege('pg_catalog.pg_control_system()', 'execute')
			then (select system_identifier || '/' || current_database() from pg_catalog.pg_control_system()) else '' end,
		coalesce((select extversion from pg_catalog.pg_extension where extname = 'pgmq'), ''),
		to_regprocedure('pgmq.create(text)') is not null,
		to_regprocedure('pgmq.send(text, jsonb, jsonb)') is not null,
		to_regclass('` + bindingsTable + `') is not null`,
	).QueryRow(sidepool.Into(&in.Database, &in.Address, &in.Version, &in.Installed, &in.Headers, &in.Topics))
	err := db.Send(ctx, b)
	return in, err
}

// Check is Inspect, with an error if pgmill cannot work with what it finds.
func Check(ctx context.Context, db *sidepool.Pool) (Installation, error) {
	in, err := Inspect(ctx, db)
	version := "version " + in.Version
	if in.Version == "" {
		version = "a SQL-only install"
	}
	switch {
	case err != nil:
		err = fmt.Errorf("pgmqpubsub: look for pgmq: %w", err)
	case !in.Installed:
		err = fmt.Errorf("%w in database %q; run CREATE EXTENSION IF NOT EXISTS pgmq there, or load pgmq's SQL-only install", ErrNotInstalled, in.Database)
	case !in.Headers:
		err = fmt.Errorf("%w: database %q has %s without message headers; upgrade to 1.5.1 or later with ALTER EXTENSION pgmq UPDATE", ErrTooOld, in.Database, version)
	default:
		err = schema.CheckServer(ctx, db)
	}
	return in, err
}
