package inboxmiddleware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
)

// consumer applies messages once under one name.
type consumer struct {
	options
	inbox  *Inbox
	source *handlertx.DB
	name   string
	place  *telemetry.Place
	groups *groups // Nil unless grouped.
}

func (in *Inbox) newConsumer(name string, opts []Option) (*consumer, error) {
	if name == "" || len(name) > maxName || !wire.IsText(name) {
		return nil, failure.Config("consumer", "%.64q must be 1 to %d bytes of text", name, maxName)
	}
	o, err := in.options(opts)
	if err != nil {
		return nil, err
	}
	c := &consumer{options: o, inbox: in, name: name, place: telemetry.At("pgmill.inbox", name)}
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.sources[o.db] == nil && in.life.Err() == nil {
		in.sources[o.db] = handlertx.Open(in.pool, in.schema, o.db, in.logger)
	}
	c.source = in.sources[o.db]
	if o.grouped {
		c.groups = newGroups(c)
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
	ctx    context.Context
	id     string // As stored.
	origin delivery.Origin
	msg    *message.Message
	err    error // The result.
}

func (j *job) applied() bool { return j.err == nil || errors.Is(j.err, errRepeat) }

// newJob returns a job whose result is set if the message cannot be applied.
func (c *consumer) newJob(ctx context.Context, msg *message.Message) *job {
	id := cmp.Or(msg.UUID, msg.Metadata[wire.MessageID])
	j := &job{ctx: ctx, id: storedID(id), origin: delivery.OriginOf(ctx), msg: msg}
	j.origin.Service = storedID(cmp.Or(c.inbox.config.Service, j.origin.Service))
	switch {
	case id == "":
		j.err = errNoID
	case c.inbox.life.Err() != nil:
		j.err = failure.Unhandled(failure.ErrClosed)
	case ctx.Err() != nil:
		j.err = fmt.Errorf("inboxmiddleware: the message's context had already ended (if Timeout runs inside Retry, set Retry.ResetContextOnRetry): %w", ctx.Err())
	}
	return j
}

// apply runs handler unless msg was applied before. It returns a panic as an
// error, and leaves msg's context as it found it.
func (c *consumer) apply(msg *message.Message, handler *handlertx.Handler) error {
	ctx, op := c.place.Process(msg.Context(), msg)
	j := c.newJob(ctx, msg)
	err := j.err
	switch {
	case err != nil:
	case c.groups != nil:
		err = c.groups.apply(j, handler)
	default:
		c.attempt(ctx, []*job{j}, func(_ context.Context, tx *handlertx.Tx, _ []*job) (int, error) {
			return 0, c.run(j, tx, handler)
		})
		err = j.err
	}
	if err = c.result(ctx, err); errors.Is(err, handlertx.ErrLeft) {
		op.End(ctx, nil)
	} else {
		op.End(ctx, err)
	}
	return err
}

// result counts a repeat, which is a success.
func (c *consumer) result(ctx context.Context, err error) error {
	if errors.Is(err, errRepeat) {
		c.place.Duplicate(ctx)
		return nil
	}
	return err
}

// run calls the handler in tx and writes the messages that it returns.
func (c *consumer) run(j *job, tx *handlertx.Tx, handler *handlertx.Handler) error {
	return cmp.Or(handler.Run(j.ctx, tx, j.msg, c.inbox.config.Outbox), j.ctx.Err())
}

// work handles in tx the jobs that are no repeats. With an error it returns the
// index of the job at fault, or unknown.
type work func(ctx context.Context, tx *handlertx.Tx, fresh []*job) (culprit int, err error)

const unknown = -1

// attempt applies jobs, which have distinct ids and one service, in a transaction
// of their own, and sets their results. One that the context already carries is
// never joined, since it would commit after the ack. It returns the job at fault,
// if that is known.
func (c *consumer) attempt(ctx context.Context, jobs []*job, do work) (culprit *job) {
	tx, fresh, err := c.begin(ctx, jobs)
	if err == nil {
		var at int
		if at, err = c.commit(ctx, tx, fresh, do); at != unknown {
			culprit = fresh[at]
		}
	}
	if errors.Is(err, errUnanswered) && c.areMarked(ctx, fresh) {
		err = nil
	}
	for _, j := range fresh {
		j.err = err
	}
	return culprit
}

// commit does the work and commits it. It closes tx.
func (c *consumer) commit(ctx context.Context, tx *handlertx.Tx, fresh []*job, do work) (culprit int, err error) {
	defer tx.Close(ctx)
	if len(fresh) == 0 {
		return unknown, nil
	}
	if culprit, err = do(ctx, tx, fresh); err != nil {
		return culprit, tx.Judge(ctx, err)
	}
	switch err = tx.Commit(ctx, ""); {
	case err == nil:
		return unknown, nil
	case tx.Lost():
		err = fmt.Errorf("%w: %w", errUnanswered, err)
	default:
		err = fmt.Errorf("inboxmiddleware: commit: %w", err)
	}
	return unknown, tx.Judge(ctx, err)
}

// areMarked reports whether a commit whose reply was lost has happened. Writing
// the marks again, unlike reading them, waits for one that is still under way.
func (c *consumer) areMarked(ctx context.Context, jobs []*job) bool {
	tx, fresh, err := c.begin(ctx, jobs)
	if err == nil {
		tx.Close(ctx)
	}
	return len(fresh) == 0
}

const (
	// markTries bounds the tries that fail for a cause which should pass at once.
	markTries = 10
	// waitTries is how often a leased message waits for its mark before it makes
	// room for other keys.
	waitTries = 3
)

// begin returns an open transaction that holds the marks of the fresh jobs. The
// others get the result errRepeat. After an error all count as fresh.
func (c *consumer) begin(ctx context.Context, jobs []*job) (tx *handlertx.Tx, fresh []*job, err error) {
	lease := jobs[0].origin.Lease
	for try := 1; ; try++ {
		if tx, err = c.source.Acquire(ctx); err != nil {
			return nil, jobs, fmt.Errorf("inboxmiddleware: %w", err)
		}
		mark := c.mark(jobs, &fresh)
		if err = tx.Begin(ctx, handlertx.Options{Isolation: c.isolation, Lease: lease, First: []*pgx.QueuedQuery{mark}, Shared: c.grouped}); err == nil {
			return tx, fresh, nil
		}
		tx.Close(ctx)

		switch code := pgerr.Code(err); {
		case code == pgerrcode.LockNotAvailable:
			if msg := jobs[0].msg; try == waitTries && c.name == message.HandlerNameFromCtx(ctx) && handlertx.Inside(msg) {
				return nil, jobs, failure.Config("consumer", "%q is also the name of the router's handler around it, whose inbox holds the same mark; rename the handler", c.name)
			}
			c.source.Evict()
			if try == waitTries {
				c.inbox.logger.Info("Another transaction holds a message's mark, waiting", watermill.LogFields{"consumer": c.name, "message_uuid": jobs[0].id})
			}
			if len(jobs) > 1 || lease > 0 && try >= waitTries {
				return nil, jobs, failure.RetryAfter(failure.Unhandled(errHeld), min(lease/8, time.Second))
			}
		// Above read committed, this is what waiting for a copy that then commits
		// looks like. A new snapshot sees its mark.
		case code == pgerrcode.SerializationFailure && try < markTries:
		// The pool's connections have been replaced.
		case code == pgerrcode.ReadOnlySQLTransaction && try == 1:
		default:
			return nil, jobs, fmt.Errorf("inboxmiddleware: write the mark: %w", err)
		}
	}
}
