package consumer

import (
	"context"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// A message that kills its process cannot be nacked, and a lapsed lease does not
// say which of the messages in hand was to blame, or whether any was. So lapses
// use no attempts. A message whose second claim lapses too is a suspect: it runs
// while no other suspect does, and its attempt is counted beforehand and taken
// back after.

// suspects is shared by all consumers, as is the process.
var suspects = make(chan struct{}, 1)

// isolate waits for a suspect's turn, and reports false if it must be handed back.
func (c *Consumer) isolate(w *feed.Work[claim], j *job) (release func(), isolated bool) {
	select {
	case suspects <- struct{}{}:
	case <-w.Stopping:
		return nil, false
	case <-w.Context.Done():
		return nil, false
	}
	if !c.count(w.Context, j, j.Value.Attempts+1) {
		<-suspects
		return nil, false
	}
	return func() {
		// It survived, but the next suspect may kill the process before it is settled.
		c.count(w.Context, j, j.Value.Attempts)
		<-suspects
	}, true
}

// count records a running message's attempts, and reports whether it could.
func (c *Consumer) count(ctx context.Context, j *job, attempts int) bool {
	record := j.Value.Record
	record.Attempts = attempts
	var matched int64
	b := sidepool.NewBatch()
	feed.Group[claim]{j}.Queue(b, c.sql.record, record.Headers()).Exec(sidepool.Affected(&matched))
	return c.DB.Send(ctx, b) == nil && matched > 0
}
