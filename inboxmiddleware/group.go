package inboxmiddleware

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/pgerr"
)

// groupTimeout bounds a group's begin and commit, which no one message's
// context may cancel.
const groupTimeout = 30 * time.Second

// groups gathers a consumer's concurrent messages into shared transactions.
type groups struct {
	gather.Gatherer[*member]
	consumer *consumer
	// inTurnOnly records that a handler has done more than a pipeline allows.
	inTurnOnly atomic.Bool
}

type member struct {
	job
	// mu is held while the group uses the message, which it does only as long as
	// the job's context lasts.
	mu sync.Mutex
}

type call = gather.Call[*member]

func newGroups(c *consumer) *groups {
	g := &groups{consumer: c}
	g.Lanes, g.MaxWeight = c.inbox.config.GroupTransactions, c.inbox.config.GroupSize
	g.Flush = func(_ context.Context, calls []*call) { g.settle(calls, g.inTurnOnly.Load()) }
	return g
}

func (g *groups) apply(j job) error {
	m := &member{job: j}
	err := g.Do(j.ctx, m, 1)
	// Do returns as soon as the context ends, but the handler may be running. If
	// its group goes on to commit, the redelivery is a repeat.
	m.mu.Lock()
	defer m.mu.Unlock()
	return err
}

// settle gives every call its result, in as few transactions as failures allow.
func (g *groups) settle(calls []*call, inTurn bool) {
	for len(calls) > 0 {
		var group []*call
		group, calls = distinct(calls)
		if len(group) == 1 {
			m := group[0].Item
			group[0].Err = m.whileWaiting(func() error { return g.consumer.alone(&m.job) })
			continue
		}
		for _, part := range g.try(group, inTurn) {
			g.settle(part, true)
		}
	}
}

// distinct takes the first call of each id. Its copies wait for the outcome.
func distinct(calls []*call) (group, copies []*call) {
	if len(calls) == 1 {
		return calls, nil
	}
	seen := make(map[string]struct{}, len(calls))
	group = make([]*call, 0, len(calls))
	for _, c := range calls {
		if _, ok := seen[c.Item.id]; ok {
			copies = append(copies, c)
		} else {
			seen[c.Item.id] = struct{}{}
			group = append(group, c)
		}
	}
	return group, copies
}

// try applies a group in one transaction, and returns the parts that are still
// to be settled in turn.
func (g *groups) try(group []*call, inTurn bool) (parts [][]*call) {
	ids := make([]string, len(group))
	for i, c := range group {
		ids[i] = c.Item.id
	}
	ctx, cancel := context.WithTimeout(context.Background(), groupTimeout)
	defer cancel()
	tx, repeats, err := g.consumer.begin(ctx, ids)
	if err != nil {
		if ctx.Err() != nil {
			err = failure.Outage(err)
		}
		for _, c := range group {
			c.Err = err
		}
		return nil
	}
	defer tx.Close(ctx)

	fresh := make([]*call, 0, len(group))
	for _, c := range group {
		if slices.Contains(repeats, c.Item.id) {
			c.Err = errRepeat
		} else {
			fresh = append(fresh, c)
		}
	}
	if inTurn {
		parts = g.inTurn(fresh, tx)
	} else if !g.pipelined(fresh, tx) {
		parts = [][]*call{fresh}
	}
	if parts != nil {
		return parts
	}

	ctx, cancel = context.WithTimeout(context.Background(), groupTimeout)
	defer cancel()
	// Halving finds the message that breaks a deferred constraint. If only the
	// reply to the commit was lost, the halves find their marks.
	if tx.Commit(ctx) != nil {
		return halves(fresh)
	}
	return nil
}

// inTurn runs the handlers one after another. It returns nil if tx may commit,
// and otherwise the parts to run again, each smaller than the group.
//
// There are no savepoints, which would cost every message a round trip. Instead
// the messages before a failure, which are known to work, run once more by
// themselves. The rest are halved, so that many failures do not each roll back
// the marks of a whole group.
func (g *groups) inTurn(calls []*call, tx transaction) (parts [][]*call) {
	for i, c := range calls {
		err := c.Item.whileWaiting(func() error { return g.consumer.run(&c.Item.job, tx) })
		if err == nil {
			continue
		}
		parts = append([][]*call{calls[:i]}, halves(calls[i+1:])...)
		// Its neighbours' locks and reads may be to blame, so it gets a run alone.
		if code := pgerr.Code(err); code == pgerrcode.DeadlockDetected || code == pgerrcode.SerializationFailure {
			return append(parts, calls[i:i+1])
		}
		c.Err = err
		return parts
	}
	return nil
}

func halves(calls []*call) [][]*call {
	return [][]*call{calls[:len(calls)/2], calls[len(calls)/2:]}
}

// whileWaiting calls use unless the message's owner has stopped waiting.
func (m *member) whileWaiting(use func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.ctx.Err(); err != nil {
		return err
	}
	return use()
}
