package txctx

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
)

// OfMessages returns the context and the transaction, if any, of one Publish
// call, which has at least one message. All must agree on the transaction.
func OfMessages(msgs []*message.Message) (context.Context, *Tx, error) {
	var ctx context.Context
	var tx *Tx
	for i, msg := range msgs {
		switch {
		case msg == nil:
			return nil, nil, failure.Config("messages", "number %d is nil", i)
		case i == 0:
			ctx = msg.Context()
			tx = From(ctx)
		case !Same(tx, From(msg.Context())):
			return nil, nil, failure.Config("messages", "those of one Publish call must all carry the same transaction, or none")
		}
	}
	return ctx, tx, nil
}
