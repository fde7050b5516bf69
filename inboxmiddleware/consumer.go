package inboxmiddleware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
)

// consumer applies messages once under one name.
type consumer struct {
	options
	inbox  *Inbox
	name   string
	place  *telemetry.Place
	groups *groups // Nil unless grouped.
	// sameDatabase records that db is known to reach the inbox's database.
	sameDatabase atomic.Bool
	// cuts counts, by id, the runs that ended with their connection lost.
	cuts memo.Map[string, *atomic.Int32]
}

func (in *Inbox) newConsumer(name string, opts []Option) (*consumer, error) {
	if name == "" || len(name) > maxConsumer || !wire.IsText(name) {
		return nil, failure.Config("consumer", "%.64q must be 1 to %d bytes of text", name, maxConsumer)
	}
	o, err := in.options(opts)
	if err != nil {
		return nil, err
	}
	c := &consumer{options: o, inbox: in, name: name, place: telemetry.At("pgmill.inbox", name)}
	if o.grouped {
		c.groups = newGroups(c)
		in.mu.Lock()
		defer in.mu.Unlock()
		in.groups = append(in.groups, c.groups)
	}
	return c, nil
}

func (in *Inbox) options(opts []Option) (options, error) {
	o := options{isolation: in.config.Isolation}
	for _, set := range opts {
		set(&o)
	}
	return o, o.check()
}

// job is one message on its way through a consumer.
type job struct {
	ctx     context.Context
	id      string // As stored.
	msg     *message.Message
	handler *handlertx.Handler
}

// apply runs handler unless msg was applied before. It returns a panic as an
// error, and leaves msg's context as it found it.
func (c *consumer) apply(msg *message.Message, handler *handlertx.Handler) error {
	ctx, op := c.place.Process(msg.Context(), msg)
	err := c.dispatch(ctx, msg, handler)
	if errors.Is(err, errRepeat) {
		c.place.Duplicate(ctx)
		err = nil
	}
	op.End(ctx, err)
	return err
}

func (c *consumer) dispatch(ctx context.Context, msg *message.Message, handler *handlertx.Handler) error {
	id := cmp.Or(msg.UUID, msg.Metadata[wire.MessageID])
	switch {
	case id == "":
		return errNoID
	case c.inbox.life.Err() != nil:
		return failure.Outage(failure.ErrClosed)
	case ctx.Err() != nil:
		return fmt.Errorf("inboxmiddleware: the message's context had already ended (if Timeout runs inside Retry, set Retry.ResetContextOnRetry): %w", ctx.Err())
	}
	j := job{ctx: ctx, id: storedID(id), msg: msg, handler: handler}
	if c.groups != nil {
		return c.groups.apply(j)
	}
	return c.alone(&j)
}

// alone applies a message in a transaction of its own. One that the context
// already carries is never joined, since it would commit after the ack.
func (c *consumer) alone(j *job) error {
	tx, repeats, err := c.begin(j.ctx, []string{j.id})
	if err != nil {
		return err
	}
	defer tx.Close(j.ctx)
	if len(repeats) > 0 {
		return errRepeat
	}
	if err := c.run(j, tx); err != nil {
		return err
	}
	if err := tx.Commit(j.ctx); err != nil {
		return c.judge(j, tx, fmt.Errorf("inboxmiddleware: commit: %w", err))
	}
	return nil
}

// run calls the handler in tx and writes the messages that it returns. After
// an error, tx must not commit.
func (c *consumer) run(j *job, tx workspace) error {
	err := j.handler.Run(j.ctx, tx, j.msg, c.inbox.config.Outbox)
	return c.judge(j, tx, cmp.Or(err, j.ctx.Err()))
}

// maxCuts is how often a message may lose its connection at no cost.
const maxCuts = 5

// judge decides whether the failure of a run is an outage. pgx closes a
// connection whose query is cancelled or runs out of time, which looks like
// one. But an outage cuts a run once, and the next cannot begin until it is
// over: a message that is cut again and again must use up its attempts.
func (c *consumer) judge(j *job, tx workspace, err error) error {
	if err == nil || !tx.Lost(j.ctx) {
		return err
	}
	if err = lostTo(j.ctx, err); !pgerr.IsOutage(err) || failure.IsPermanent(err) {
		return err
	}
	if cuts := c.cuts.Get(j.id, func() *atomic.Int32 { return new(atomic.Int32) }).Add(1); cuts > maxCuts {
		// Only the text is kept, since the error itself says outage.
		return fmt.Errorf("%w, in %d runs of this message: %s", handlertx.ErrClosed, cuts, err.Error())
	}
	return err
}

// lostTo marks the error of a lost connection as an outage, unless the handler
// was stopped or too slow.
func lostTo(ctx context.Context, err error) error {
	if ctx.Err() != nil || tooSlow(err) {
		return err
	}
	return failure.Outage(err)
}

func tooSlow(err error) bool {
	const idleInTransactionTimeout, transactionTimeout = "25P03", "25P04"
	code := pgerr.Code(err)
	return code == idleInTransactionTimeout || code == transactionTimeout ||
		errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}
