// Package contracts holds the events that the shop's services exchange, and the
// commands that they give themselves.
package contracts

import "github.com/pgmill/pgmill/envelopemarshal"

// All knows every message by its stable name and version.
var All = envelopemarshal.MustNew(
	envelopemarshal.Contract[OrderPlacedV1]("storefront.order-placed", 1),
	envelopemarshal.Contract[OrderPlaced]("storefront.order-placed", 2),
	envelopemarshal.Upcast(func(old OrderPlacedV1) (OrderPlaced, error) {
		lines := []Line{{SKU: old.SKU, Quantity: old.Quantity}}
		return OrderPlaced{Order: old.Order, Lines: lines, Cents: old.Cents, Card: old.Card}, nil
	}),
	envelopemarshal.Derived[OrderConfirmed]("storefront"),
	envelopemarshal.Derived[OrderCancelled]("storefront"),
	envelopemarshal.Derived[StockReserved]("fulfilment"),
	envelopemarshal.Derived[StockShort]("fulfilment"),
	envelopemarshal.Derived[ShipmentBooked]("fulfilment"),
	envelopemarshal.Derived[PaymentCaptured]("payments"),
	envelopemarshal.Derived[PaymentDeclined]("payments"),

	envelopemarshal.Derived[ExpireOrder]("storefront"),
	envelopemarshal.Derived[CollectParcels]("fulfilment"),
	envelopemarshal.Derived[ChargeCard]("payments"),
	envelopemarshal.Derived[VoidCharge]("payments"),
)

// Order is part of every message about an order, and makes the order's id its key.
type Order struct {
	OrderID string `json:"orderId"`
}

// EnvelopeAggregate implements envelopemarshal.Aggregated.
func (o Order) EnvelopeAggregate() (aggregateType, aggregateID string) { return "Order", o.OrderID }

// Line is a quantity of one product.
type Line struct {
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
}

// OrderPlacedV1 is [OrderPlaced] from when an order had only one product.
type OrderPlacedV1 struct {
	Order
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
	Cents    int    `json:"cents"`
	Card     string `json:"card"`
}

// OrderPlaced starts an order. No two of its lines have the same product.
type OrderPlaced struct {
	Order
	Lines []Line `json:"lines"`
	Cents int    `json:"cents"`
	// Card is the payment provider's token for a card.
	Card string `json:"card"`
}

// OrderConfirmed says that an order has both its stock and its payment.
type OrderConfirmed struct{ Order }

// Cause is why an order was cancelled.
type Cause string

// The causes of a cancellation.
const (
	Shortage Cause = "shortage"
	Declined Cause = "declined"
	Unpaid   Cause = "unpaid"
)

// OrderCancelled asks every service to undo its part of an order.
type OrderCancelled struct {
	Order
	Cause Cause `json:"cause"`
}

// StockReserved says that all of an order's lines are reserved.
type StockReserved struct{ Order }

// StockShort says that none is, because there is too little of one product.
type StockShort struct {
	Order
	SKU string `json:"sku"`
}

// ShipmentBooked says that a confirmed order is on its way.
type ShipmentBooked struct {
	Order
	Shipment int64 `json:"shipment"`
}

// PaymentCaptured says that the card was charged.
type PaymentCaptured struct{ Order }

// PaymentDeclined says that the provider refused the card.
type PaymentDeclined struct{ Order }

// ExpireOrder cancels an order that has not been paid in time.
type ExpireOrder struct{ Order }

// CollectParcels hands the shipments that have been booked to the courier.
type CollectParcels struct{}

// ChargeCard asks the provider for an order's money.
type ChargeCard struct {
	Order
	Card  string `json:"card"`
	Cents int    `json:"cents"`
}

// VoidCharge asks the provider to give back what it has taken for an order, and to take no more.
type VoidCharge struct{ Order }
