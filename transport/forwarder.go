package transport

import (
	"cmp"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/outboxforwarder"
)

// destination is the same on every transport, so that the progress which the
// outbox has stored still holds after a change.
const destination = "default"

// NewForwarder returns the forwarder that moves the outbox into the transport,
// and into any Config.Forwarder.Destinations beside it. The caller runs it.
func (t *Transport) NewForwarder() (*outboxforwarder.Forwarder, error) {
	if onPGMQ, ok := t.carrier.(*pgmqCarrier); ok {
		if err := onPGMQ.checkUnrouted(t.side); err != nil {
			return nil, err
		}
	}
	config := t.config.forwarder()
	config.Destinations = slices.Concat([]outboxforwarder.Destination{{Name: destination, Publisher: t.Publisher()}}, config.Destinations)
	return outboxforwarder.NewForwarder(t.pool, config, t.logger)
}

// forwarder returns the forwarder's settings, with what other sections imply.
func (c Config) forwarder() outboxforwarder.Config {
	f := c.Forwarder
	f.Schema, f.Service = cmp.Or(f.Schema, c.Outbox.Schema), cmp.Or(f.Service, c.Outbox.Service, c.Service)
	f.KeyHeader = cmp.Or(f.KeyHeader, c.consumer().KeyHeader)
	return f
}

// Publisher returns the transport's publisher. Only on pgmq and local can it
// join the transaction in a message's context, and the other built-in ones refuse
// such a message: code that should run on any transport publishes to the outbox.
//
// Its Close does nothing, since a router closes the publisher of each handler
// that stops. [Transport.Close] closes it.
func (t *Transport) Publisher() message.Publisher { return publisher{t.carrier.Publisher()} }

// publisher passes on what a forwarder may ask of a destination.
type publisher struct{ message.Publisher }

func (publisher) Close() error { return nil }

// Pool is nil unless the publisher can join a forwarder's transaction.
func (p publisher) Pool() *pgxpool.Pool {
	if inner, ok := p.Publisher.(interface{ Pool() *pgxpool.Pool }); ok {
		return inner.Pool()
	}
	return nil
}

// Address is equal for publishers that reach the same consumers, or empty.
func (p publisher) Address() string {
	if inner, ok := p.Publisher.(interface{ Address() string }); ok {
		return inner.Address()
	}
	return ""
}

// ReportsEach says whether outer's errors can tell how each message fared.
func (p publisher) ReportsEach(outer message.Publisher) bool {
	_, unwrapped := outer.(publisher)
	inner, ok := p.Publisher.(interface{ ReportsEach(message.Publisher) bool })
	return unwrapped && ok && inner.ReportsEach(p.Publisher)
}
