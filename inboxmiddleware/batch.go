package inboxmiddleware

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// Batch returns a function that applies many messages in one transaction, and
// returns a result for each. handle gets them in order and without repeats. Its
// context has the transaction and the first message's values, and ends with that
// of any message.
//
// If handle fails or panics, it is called again with halves of the batch until
// the bad message is alone, so it must have no effect outside the transaction.
// Only that message gets the error. Later ones of its key are not tried.
//
// Like [Inbox.Middleware], it panics on an argument that cannot work.
func (in *Inbox) Batch(consumerName string, handle func(ctx context.Context, msgs []*message.Message) error, opts ...Option) func(msgs []*message.Message) []error {
	c, err := in.newConsumer(consumerName, opts)
	if handle == nil {
		err = failure.Config("Batch", "%q has no function", consumerName)
	}
	if err != nil {
		panic(err)
	}
	do := func(ctx context.Context, tx *handlertx.Tx, fresh []*job) (int, error) {
		msgs := make([]*message.Message, len(fresh))
		for i, j := range fresh {
			msgs[i] = j.msg
		}
		return unknown, cmp.Or(tx.Call(ctx, func(ctx context.Context) error { return handle(ctx, msgs) }), ctx.Err())
	}
	return func(msgs []*message.Message) []error {
		if len(msgs) == 0 {
			return nil
		}
		jobs := make([]*job, len(msgs))
		for i, msg := range msgs {
			jobs[i] = c.newJob(delivery.Ensure(msg), msg)
		}
		ctx, op := c.place.ProcessBatch(jobs[0].ctx, msgs)
		(&batch{consumer: c, do: do, span: op, stopped: map[int64]bool{}}).apply(jobs)
		results := make(failure.Each, len(jobs))
		for i, j := range jobs {
			results[i] = c.result(j.ctx, j.err)
		}
		op.End(ctx, results.Err())
		return results
	}
}

// batch gives jobs their results in as few transactions as failures allow.
type batch struct {
	*consumer
	do work
	// span, if any, is the parent of what the transactions do.
	span telemetry.Operation
	// stopped has the keys of the jobs that have failed. It is nil if order is
	// somebody else's concern.
	stopped map[int64]bool
}

// apply settles the first job of each id. Its copies wait for the outcome.
func (b *batch) apply(jobs []*job) {
	for len(jobs) > 0 {
		var distinct, copies []*job
		first := make(map[string]*job, len(jobs))
		for _, j := range jobs {
			if first[j.id] == nil || j.err != nil {
				first[j.id], distinct = j, append(distinct, j)
			} else {
				copies = append(copies, j)
			}
		}
		b.settle(distinct)
		for _, j := range copies {
			if original := first[j.id]; original.applied() && original.origin.Service == j.origin.Service {
				j.err = errRepeat
			}
		}
		jobs = slices.DeleteFunc(copies, func(j *job) bool { return j.err != nil })
	}
}

// settle applies, in order, the jobs that have no result yet.
func (b *batch) settle(jobs []*job) {
	for len(jobs) > 0 {
		var together []*job
		if together, jobs = b.next(jobs); len(together) > 0 {
			b.try(together)
		}
	}
}

// next takes from the front of jobs those that can share a transaction.
func (b *batch) next(jobs []*job) (together, rest []*job) {
	for i, j := range jobs {
		if b.stopped[j.origin.Key] {
			j.err = failure.ErrSkipped
		}
		j.err = cmp.Or(j.err, j.ctx.Err())
		switch {
		case len(together) == 0 && j.err != nil:
			b.stop(j)
		case errors.Is(j.err, failure.ErrSkipped):
		// A failure stops only what follows it.
		case len(together) > 0 && (j.err != nil || j.origin.Service != together[0].origin.Service):
			return together, jobs[i:]
		default:
			together = append(together, j)
		}
	}
	return together, nil
}

func (b *batch) stop(j *job) {
	if b.stopped != nil && j.origin.Key != 0 {
		b.stopped[j.origin.Key] = true
	}
}

// try applies jobs in one transaction, or else in smaller ones.
//
// There are no savepoints, which would cost every message a round trip. Halving
// keeps many failures from each rolling back the marks of a whole batch.
func (b *batch) try(jobs []*job) {
	ctx, cancel := context.WithCancel(b.span.Context(jobs[0].ctx))
	defer cancel()
	for _, j := range jobs[1:] {
		defer context.AfterFunc(j.ctx, cancel)()
	}
	culprit := b.attempt(ctx, jobs, b.do)
	failed := slices.DeleteFunc(slices.Clone(jobs), (*job).applied)
	if len(failed) == 0 {
		return
	}
	if err := failed[0].err; len(jobs) == 1 || len(failed) == 1 && ctx.Err() == nil || failure.IsUnhandled(err) && failure.IsOutage(err) {
		for _, j := range failed {
			b.stop(j)
		}
		return
	}
	for _, j := range failed {
		j.err = nil
	}
	// Its neighbours' locks and reads may be to blame, so a culprit too gets a run alone.
	if at := slices.Index(failed, culprit); at >= 0 {
		b.settle(failed[:at])
		b.settle(failed[at : at+1])
		failed = failed[at+1:]
	}
	b.settle(failed[:len(failed)/2])
	b.settle(failed[len(failed)/2:])
}
