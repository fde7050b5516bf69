// Package outgoing checks what is published to a transport that commits by itself.
package outgoing

import (
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// Check returns a message's delay. It refuses a message that is too large, or
// that is published in a transaction, whose rollback could not take it back.
func Check(msg *message.Message, maxBytes int) (wire.Delay, error) {
	if txctx.From(msg.Context()) != nil {
		return wire.Delay{}, failure.Permanent(failure.Config("transport",
			"this transport cannot join the transaction in the message's context; publish through the outbox, or under pgmill.WithoutTx"))
	}
	if err := wire.CheckSize(msg, maxBytes); err != nil {
		return wire.Delay{}, err
	}
	return wire.ParseDelay(msg.Metadata)
}
