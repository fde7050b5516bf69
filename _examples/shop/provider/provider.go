// Package provider stands in for a payment provider on a bad day. It keeps its
// own books on its own connections, so the shop's rollbacks do not undo a charge.
package provider

import (
	"context"
	"errors"
	"math/rand/v2"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/payments"
)

// The provider accepts one card, waits for ever for the owner of another, and declines the rest.
const (
	GoodCard       = "card-good"
	UnapprovedCard = "card-unapproved"
	DeclinedCard   = "card-declined"
)

// failureRate is the share of calls that fail before the charge, and again after it.
const failureRate = 0.02

// Tables is SQL that creates the provider's books if they are missing. A voided charge has no cents.
const Tables = `
	create schema if not exists provider;
	create table if not exists provider.charges (key text primary key, cents integer);
	create table if not exists provider.account as select false as suspended;`

// Flaky is the stand-in.
type Flaky struct{ pool *pgxpool.Pool }

// Open connects to the database that holds the provider's books.
func Open(ctx context.Context, database *pgxpool.Config) (*Flaky, error) {
	pool, err := pgxpool.NewWithConfig(ctx, database)
	if err != nil {
		return nil, err
	}
	return &Flaky{pool: pool}, nil
}

// Close closes its connections.
func (f *Flaky) Close() { f.pool.Close() }

// Charge implements payments.Provider.
func (f *Flaky) Charge(ctx context.Context, key, card string, cents int) (payments.Answer, error) {
	switch suspended, err := f.Suspended(ctx); {
	case err != nil:
		return 0, err
	case suspended:
		// Only a person can mend this, so the command is kept for one.
		return 0, pgmill.Permanent(errors.New("the provider has suspended the shop's account"))
	case rand.Float64() < failureRate:
		return 0, errors.New("the provider is unavailable")
	case card == UnapprovedCard:
		return payments.Unapproved, nil
	case card != GoodCard:
		return payments.Declined, nil
	}
	if _, err := f.pool.Exec(ctx, `insert into provider.charges values ($1, $2) on conflict do nothing`, key, cents); err != nil {
		return 0, err
	}
	if rand.Float64() < failureRate {
		return 0, errors.New("the provider's answer was lost")
	}
	return payments.Accepted, nil
}

// Void implements payments.Provider.
func (f *Flaky) Void(ctx context.Context, key string) error {
	_, err := f.pool.Exec(ctx, `insert into provider.charges values ($1) on conflict (key) do update set cents = null`, key)
	return err
}

// Suspended reports whether the provider refuses all of the shop's charges.
func (f *Flaky) Suspended(ctx context.Context) (suspended bool, err error) {
	err = f.pool.QueryRow(ctx, `select suspended from provider.account`).Scan(&suspended)
	return suspended, err
}

// SetSuspended suspends the shop's account, or restores it.
func (f *Flaky) SetSuspended(ctx context.Context, suspended bool) error {
	_, err := f.pool.Exec(ctx, `update provider.account set suspended = $1`, suspended)
	return err
}
