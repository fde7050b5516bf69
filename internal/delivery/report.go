package delivery

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
)

// ReportErrors is a middleware that reports the errors and panics of all inside it.
func ReportErrors(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx := Ensure(msg)
		from(ctx).watched.Store(true)
		return reporting(ctx, next, msg)
	}
}

// ReportFromInside is ReportErrors for a router whose other middleware came
// first, and so stands outside. Unless a ReportErrors is among that, it returns
// an error that reports what failure.Permanent or RetryAfter makes of it.
func ReportFromInside(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx := msg.Context()
		if from(ctx) == nil {
			return next(msg)
		}
		produced, err := reporting(ctx, next, msg)
		if err != nil && !from(ctx).watched.Load() {
			err = failure.OnMark(err, func(marked error) { Report(ctx, marked) })
		}
		return produced, err
	}
}

func reporting(ctx context.Context, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	defer func() {
		if value := recover(); value != nil {
			Report(ctx, failure.Panicked(value))
			panic(value)
		}
	}()
	produced, err := next(msg)
	Report(ctx, err)
	return produced, err
}
