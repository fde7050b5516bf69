package storefront

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/contracts"
)

// Product is something that the shop sells.
type Product struct {
	SKU   string `json:"sku"`
	Name  string `json:"name"`
	Cents int    `json:"cents"`
}

// Catalogue lists the products.
var Catalogue = []Product{
	{"wheat", "Wheat flour, 1 kg", 240},
	{"rye", "Rye flour, 1 kg", 290},
	{"spelt", "Spelt flour, 1 kg", 380},
	{"oats", "Rolled oats, 500 g", 190},
	{"semolina", "Semolina, 500 g", 210},
	{"starter", "Sourdough starter", 650},
	{"basket", "Proving basket", 1450},
	{"millstone", "Antique millstone", 48000},
}

// Basket is an order as a customer sends it.
type Basket struct {
	Customer string           `json:"customer"`
	Card     string           `json:"card"`
	Lines    []contracts.Line `json:"lines"`
}

const maxQuantity = 99

var (
	errInvalid = errors.New("invalid order")
	errTaken   = errors.New("another order has this id")

	token = regexp.MustCompile(`^[a-z0-9-]{1,64}$`)
)

// price checks the basket and returns its total.
func (b Basket) price() (cents int, err error) {
	switch {
	case strings.TrimSpace(b.Customer) == "" || utf8.RuneCountInString(b.Customer) > 80 || strings.ContainsFunc(b.Customer, unicode.IsControl):
		return 0, fmt.Errorf("%w: the name must be one line of 1 to 80 characters", errInvalid)
	case !token.MatchString(b.Card):
		return 0, fmt.Errorf("%w: the card must be a token from the payment provider", errInvalid)
	case len(b.Lines) == 0:
		return 0, fmt.Errorf("%w: the basket is empty", errInvalid)
	}
	seen := map[string]bool{}
	for _, line := range b.Lines {
		i := slices.IndexFunc(Catalogue, func(p Product) bool { return p.SKU == line.SKU })
		switch {
		case i < 0:
			return 0, fmt.Errorf("%w: there is no product %.40q", errInvalid, line.SKU)
		case seen[line.SKU]:
			return 0, fmt.Errorf("%w: %s is listed twice", errInvalid, line.SKU)
		case line.Quantity < 1 || line.Quantity > maxQuantity:
			return 0, fmt.Errorf("%w: the quantity of %s must be 1 to %d", errInvalid, line.SKU, maxQuantity)
		}
		seen[line.SKU] = true
		cents += line.Quantity * Catalogue[i].Cents
	}
	return cents, nil
}

// place commits an order together with its event and its timeout. The customer
// chooses the id, and so can send an order again after getting no answer.
func (s storefront) place(ctx context.Context, id string, b Basket) error {
	if !token.MatchString(id) {
		return fmt.Errorf("%w: the id must be 1 to 64 lower-case letters, digits or -", errInvalid)
	}
	cents, err := b.price()
	if err != nil {
		return err
	}
	return pgmill.InTx(ctx, s.pool, func(ctx context.Context, tx pgx.Tx) error {
		inserted, err := tx.Exec(ctx, `
			insert into storefront.orders (id, customer, card, lines, cents) values ($1, $2, $3, $4, $5)
			on conflict (id) do nothing`, id, b.Customer, b.Card, b.Lines, cents)
		if err != nil {
			return err
		}
		if inserted.RowsAffected() == 0 {
			return checkRepeat(ctx, tx, id, b)
		}
		order := contracts.Order{OrderID: id}
		if err := s.startTimeout(ctx, order); err != nil {
			return err
		}
		return s.svc.Publish(ctx, contracts.OrderPlaced{Order: order, Lines: b.Lines, Cents: cents, Card: b.Card})
	})
}

// checkRepeat accepts a basket only if it is the one that the order was placed with.
func checkRepeat(ctx context.Context, tx pgx.Tx, id string, b Basket) error {
	var same bool
	err := tx.QueryRow(ctx, `select customer = $2 and card = $3 and lines = $4 from storefront.orders where id = $1`,
		id, b.Customer, b.Card, b.Lines).Scan(&same)
	if err == nil && !same {
		return errTaken
	}
	return err
}

// progress is an order as its customer sees it.
type progress struct {
	Customer string `json:"customer"`
	Cents    int    `json:"cents"`
	Status   string `json:"status"`
	Cause    string `json:"cause,omitempty"`
	Reserved bool   `json:"reserved"`
	Paid     bool   `json:"paid"`
	Shipment int64  `json:"shipment,omitempty"`
}

func (s storefront) find(ctx context.Context, id string) (p progress, err error) {
	if !token.MatchString(id) {
		return p, pgx.ErrNoRows
	}
	err = s.pool.QueryRow(ctx, `
		select customer, cents, status, coalesce(cause, ''), reserved, paid, coalesce(shipment, 0)
		from storefront.orders where id = $1`, id).Scan(&p.Customer, &p.Cents, &p.Status, &p.Cause, &p.Reserved, &p.Paid, &p.Shipment)
	return p, err
}
