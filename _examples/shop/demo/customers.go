package demo

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/_examples/shop/storefront"
)

// MinOrders is the least number of orders among which every fault occurs.
const MinOrders = 100

// order is one order of the drill, with what is meant to go wrong.
type order struct {
	id     string
	basket storefront.Basket
	// rolledBack orders fail at COMMIT, and old ones are published as version 1.
	rolledBack, old bool
	// failsAt is the table at which a handler fails once, if any.
	failsAt string
}

// plan returns the same orders on every run.
func plan(count int) []order {
	random := rand.New(rand.NewPCG(1, 2))
	plentiful := slices.DeleteFunc(slices.Clone(storefront.Catalogue), func(p storefront.Product) bool { return p.SKU == "millstone" })
	orders := make([]order, count)
	for i := range orders {
		o := order{
			id:     fmt.Sprintf("order-%d", i+1),
			basket: storefront.Basket{Customer: fmt.Sprintf("Customer %d", i+1), Card: provider.GoodCard},
		}
		products := 1
		if i%8 == 0 {
			products = 2
		}
		for _, p := range random.Perm(len(plentiful))[:products] {
			o.basket.Lines = append(o.basket.Lines, contracts.Line{SKU: plentiful[p].SKU, Quantity: 1 + random.IntN(3)})
		}
		switch i % MinOrders {
		case 5, 30, 55, 80:
			o.rolledBack, o.basket.Customer = true, "Rolled Back"
		case 10, 35, 60, 85:
			o.basket.Card = provider.DeclinedCard
		case 12, 62:
			o.basket.Card = provider.UnapprovedCard
		case 15, 40, 65, 90:
			o.basket.Lines = append(o.basket.Lines, contracts.Line{SKU: "millstone", Quantity: 3})
		case 20, 70:
			o.old, o.basket.Lines = true, o.basket.Lines[:1]
		case 22:
			o.failsAt = "reservations"
		case 47:
			o.failsAt = "payments"
		case 72:
			o.failsAt = "shipments"
		}
		orders[i] = o
	}
	return orders
}

// place returns whether the storefront accepted an order. It sends the order
// again for as long as there is no answer.
func (s *Shop) place(ctx context.Context, client *http.Client, o order) (accepted bool, err error) {
	if o.old {
		return true, s.placeAsOldRelease(ctx, o)
	}
	body, err := json.Marshal(o.basket)
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	for {
		request, err := http.NewRequestWithContext(ctx, http.MethodPut, s.URL()+"/orders/"+o.id, bytes.NewReader(body))
		if err != nil {
			return false, err
		}
		response, err := client.Do(request)
		if err == nil {
			defer response.Body.Close()
			return readAnswer(response, o)
		}
		select {
		case <-ctx.Done():
			return false, fmt.Errorf("place %s: %w", o.id, err)
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func readAnswer(response *http.Response, o order) (accepted bool, err error) {
	text, _ := io.ReadAll(response.Body) // The status is the answer.
	want := http.StatusAccepted
	if o.rolledBack {
		want = http.StatusInternalServerError
	}
	if response.StatusCode != want {
		return false, fmt.Errorf("place %s: got %s instead of %d: %q", o.id, response.Status, want, text)
	}
	return response.StatusCode == http.StatusAccepted, nil
}

// placeAsOldRelease plays a storefront that has not been upgraded yet, and still
// publishes version 1, with no timeout. It needs nothing but SQL.
func (s *Shop) placeAsOldRelease(ctx context.Context, o order) error {
	line := o.basket.Lines[0]
	product := storefront.Catalogue[slices.IndexFunc(storefront.Catalogue, func(p storefront.Product) bool { return p.SKU == line.SKU })]
	event := contracts.OrderPlacedV1{
		Order: contracts.Order{OrderID: o.id}, SKU: line.SKU, Quantity: line.Quantity, Cents: line.Quantity * product.Cents, Card: o.basket.Card,
	}
	return pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `insert into storefront.orders (id, customer, card, lines, cents) values ($1, $2, $3, $4, $5)`,
			o.id, o.basket.Customer, event.Card, o.basket.Lines, event.Cents)
		if err != nil {
			return err
		}
		_, err = tx.Exec(ctx, `select pgmill.publish('storefront.order-placed', $1, $2)`,
			event, map[string]string{"version": "1", "aggregateType": "Order", "aggregateId": o.id})
		return err
	})
}
