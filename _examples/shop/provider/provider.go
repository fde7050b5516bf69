// Package provider stands in for a payment provider on a bad day. It keeps its
// own books on its own connections, so the shop's rollbacks do not undo a charge.
package provider

import (
	"context"
	"errors"
	"math/rand/v2"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/_examples/shop/service"
)

// The provider accepts one card, and declines any other.
const (
	GoodCard     = "card-good"
	DeclinedCard = "card-declined"
)

// failureRate is the share of calls that fail before the charge, and again after it.
const failureRate = 0.02

const tables = `
	create schema if not exists provider;
	create table if not exists provider.charges (key text primary key, cents integer not null)`

// Flaky is the stand-in.
type Flaky struct{ pool *pgxpool.Pool }

// Open connects to the database that holds the provider's books.
func Open(ctx context.Context, databaseURL string) (*Flaky, error) {
	pool, err := pgxpool.New(ctx, databaseURL)
	if err != nil {
		return nil, err
	}
	if err := service.CreateTables(ctx, pool, tables); err != nil {
		pool.Close()
		return nil, err
	}
	return &Flaky{pool: pool}, nil
}

// Close closes its connections.
func (f *Flaky) Close() { f.pool.Close() }

// Charge implements payments.Provider.
func (f *Flaky) Charge(ctx context.Context, key, card string, cents int) (accepted bool, err error) {
	if rand.Float64() < failureRate {
		return false, errors.New("the provider is unavailable")
	}
	if card != GoodCard {
		return false, nil
	}
	if _, err := f.pool.Exec(ctx, `insert into provider.charges values ($1, $2) on conflict do nothing`, key, cents); err != nil {
		return false, err
	}
	if rand.Float64() < failureRate {
		return false, errors.New("the provider's answer was lost")
	}
	return true, nil
}
