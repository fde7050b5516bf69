package consumer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// claim is a leased message.
type claim struct {
	stored queue.Stored
	queue.Decoded
	id string
	// others are the service's handlers that this replica lacks, as of the claim.
	others others
	needs  needs
	// The rest says what is to become of it, unless it is acked.
	failure error
	outage  bool
	fate    fate
}

type job = feed.Job[claim]

// fate is why a job was not acked.
type fate uint8

const (
	failed   fate = iota // The retry policy decides.
	awaiting             // A handler of another replica has yet to run.
	unrouted             // Its topic has no handler yet.
	owed                 // A handler that should have had it is gone. Its job is Done, so that its key goes on.
)

// load decodes a message ahead of its turn, so that no handler waits for that.
func (c *Consumer) load(j *job) (bytes int) {
	cl := &j.Value
	bytes = cl.stored.Size()
	cl.Decoded = c.Queue.Decode(&cl.stored, j.ID)
	cl.id, cl.stored = cl.Message.UUID, queue.Stored{EnqueuedAt: cl.stored.EnqueuedAt}
	cl.Topic = cmp.Or(c.Topic, cl.Topic)
	if c.Service != nil {
		cl.needs = c.Service.needs(cl)
	}
	return bytes
}

// work delivers a worker's jobs and sets their outcomes.
func (c *Consumer) work(w *feed.Work[claim], deliver Deliver) {
	if j := w.Jobs[0]; !c.batches(j) {
		if err := c.screen(j); err != nil {
			j.Outcome, j.Value.failure = feed.Failed, err
			return
		}
		if c.Service != nil && len(j.Value.needs.here) == 0 {
			c.succeed(j)
			return
		}
		if j.Value.Lapse == queue.Lapsed {
			release, isolated := c.isolate(w, j)
			if !isolated {
				return
			}
			defer release()
		}
	}

	began := time.Now()
	deliveries, ops := make([]*Delivery, len(w.Jobs)), make([]operation, len(w.Jobs))
	for i, j := range w.Jobs {
		deliveries[i], ops[i] = c.begin(w.Context, j)
	}
	deliver(Turn{w.Stopping, w.Abandoned}, deliveries)

	var stopped []int64 // The keys whose later messages must not be acked.
	var trouble error   // The database's, once it has been asked.
	var asked bool
	for i, j := range w.Jobs {
		d := deliveries[i]
		err := failure.Safe(d.Err)
		ops[i].End(ops[i].ctx, err)
		switch {
		case slices.Contains(stopped, j.Key()):
			continue
		case err == nil:
			c.succeed(j)
			c.outage.Over()
			continue
		case d.Err != failure.ErrSkipped && !w.Interrupted(): //nolint:errorlint // A handler's error may wrap it.
			if !asked {
				trouble, asked = c.DB.Trouble(w.Context, began), true
			}
			c.fail(w, j, err, trouble)
			j.Value.Handler = d.Failed
		}
		stopped = append(stopped, j.Key())
	}
}

// batches reports whether a job may share its turn with others.
func (c *Consumer) batches(j *job) bool {
	cl := &j.Value
	return cl.needs.batch && cl.Lapse != queue.Lapsed && c.screen(j) == nil
}

// screen returns why a message is a dead letter without being delivered.
func (c *Consumer) screen(j *job) error {
	cl := &j.Value
	err := cl.Unreadable
	if err == nil && c.Screen != nil {
		err = c.Screen(cl.Message)
	}
	switch {
	case err != nil:
	case c.Service != nil && cl.Topic == "":
		err = errors.New("the message has no topic; its producer should set the name header")
	case cl.Lapse == queue.Lapsed && cl.Attempts >= c.Retry.Attempts:
		err = errors.New("its process died or hung, again and again, while handling it")
	}
	return failure.Permanent(err)
}

// operation is the handling of one message, in traces and metrics.
type operation struct {
	telemetry.Operation
	ctx context.Context
}

func (c *Consumer) begin(ctx context.Context, j *job) (*Delivery, operation) {
	cl := &j.Value
	msg := cl.Message
	cl.Message = nil
	ctx, op := c.place.Process(ctx, msg)
	c.place.Lag(ctx, time.Since(cl.stored.EnqueuedAt))
	ctx = delivery.Begin(ctx, msg)
	delivery.SetOrigin(ctx, delivery.Origin{Topic: cl.Topic, Service: c.Group, Key: j.Key(), Lease: c.Lease})
	msg.SetContext(ctx)
	return &Delivery{Message: msg, Topic: cl.Topic, Handlers: cl.needs.here}, operation{op, ctx}
}

// succeed sets the outcome of a message that this replica's handlers have had.
func (c *Consumer) succeed(j *job) {
	if j.Outcome = feed.Done; c.Service != nil && !c.Service.finish(&j.Value) {
		j.Outcome = feed.Failed
	}
}
