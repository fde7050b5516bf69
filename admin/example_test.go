package admin_test

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
)

func Example() {
	ctx := context.Background()
	url := testenv.ExampleURL()
	pool := must(pgxpool.New(ctx, url))
	defer pool.Close()
	if err := pgmill.Migrate(ctx, pool); err != nil {
		panic(err)
	}
	must(pool.Exec(ctx, `select pgmill.publish('ordering.reminder-due', '{}', '{"aggregateId": "order-42", "_watermill_delayed_for": "48h"}')`))

	if err := cancelReminders(ctx, pool); err != nil {
		panic(err)
	}
	// Output:
	// ordering.reminder-due is scheduled
	// cancelled 1
}

func cancelReminders(ctx context.Context, pool *pgxpool.Pool) error {
	a, err := admin.New(ctx, pool, admin.Config{})
	if err != nil {
		return err
	}
	order := admin.Filter{Key: "order-42"}
	for entry, err := range a.All(ctx, order) {
		if err != nil {
			return err
		}
		fmt.Println(entry.Topic, "is", entry.State)
	}
	order.States = []admin.State{admin.Scheduled}
	result, err := a.Apply(ctx, admin.Cancel, order, nil)
	fmt.Println("cancelled", result.Changed)
	return err
}
