package dispatch

import (
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// CheckOutgoing refuses a message that is too large, or that is published in a
// transaction, which a transport other than pgmq could not roll back.
func CheckOutgoing(msg *message.Message, maxBytes int) error {
	if txctx.From(msg.Context()) != nil {
		return failure.Permanent(failure.Config("transport",
			"this transport cannot join the transaction in the message's context; publish through the outbox, or under pgmill.WithoutTx"))
	}
	return wire.CheckSize(msg, maxBytes)
}
