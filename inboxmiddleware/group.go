package inboxmiddleware

import (
	"context"
	"sync"

	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/handlertx"
)

// groups gathers a consumer's concurrent messages into batches, whose handlers
// run in turn.
type groups struct {
	gather.Gatherer[*member]
	consumer *consumer
}

type member struct {
	*job
	handler *handlertx.Handler
	// mu is held while the group uses the message, which it does only as long as
	// the job's context lasts.
	mu sync.Mutex
}

func newGroups(c *consumer) *groups {
	g := &groups{consumer: c}
	g.Pool, g.Lanes, g.MaxWeight, g.Flush = c.inbox.pool, c.inbox.config.GroupTransactions, c.inbox.config.GroupSize, g.flush
	return g
}

func (g *groups) apply(j *job, handler *handlertx.Handler) error {
	m := &member{job: j, handler: handler}
	err := g.Do(j.ctx, m, 1)
	// Do returns as soon as the context ends, but the handler may be running. If
	// its group goes on to commit, the redelivery is a repeat.
	m.mu.Lock()
	defer m.mu.Unlock()
	return err
}

func (g *groups) flush(_ context.Context, calls []*gather.Call[*member]) {
	jobs, members := make([]*job, len(calls)), make(map[*job]*member, len(calls))
	for i, call := range calls {
		jobs[i], members[call.Item.job] = call.Item.job, call.Item
	}
	inTurn := func(_ context.Context, tx *handlertx.Tx, fresh []*job) (int, error) {
		for i, j := range fresh {
			if err := g.run(members[j], tx); err != nil {
				return i, err
			}
		}
		return unknown, nil
	}
	(&batch{consumer: g.consumer, do: inTurn}).apply(jobs)
	for _, call := range calls {
		call.Err = call.Item.err
	}
}

// run calls a member's handler, unless its owner has stopped waiting.
func (g *groups) run(m *member, tx *handlertx.Tx) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.ctx.Err(); err != nil {
		return err
	}
	return g.consumer.run(m.job, tx, m.handler)
}
