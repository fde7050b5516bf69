package pgmqpubsub

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// claim is a leased message.
type claim struct {
	stored pgmq.Stored
	pgmq.Decoded
	id string
	// failure is why it was nacked or refused.
	failure error
}

type job = feed.Job[claim]

// load decodes a message ahead of its turn, so that no handler waits for that.
func (s *subscription) load(j *job) (bytes int) {
	c := &j.Value
	bytes = c.stored.Size()
	c.Decoded = c.stored.Decode(s.queue, j.ID)
	c.id, c.stored = c.Message.UUID, pgmq.Stored{EnqueuedAt: c.stored.EnqueuedAt}
	return bytes
}

// handle runs one message through deliver and sets its outcome.
func (s *subscription) handle(w *feed.Work[claim], deliver func(*message.Message) error) {
	j := w.Jobs[0]
	msg := j.Value.Message
	j.Value.Message = nil

	err := s.screen(j, msg)
	if err == nil && isSuspect(j) {
		var release func()
		if release, err = s.isolate(w, j); err == nil {
			defer release()
		}
	}
	if err == nil {
		ctx, op := s.place.Process(w.Context, msg)
		s.place.Lag(ctx, time.Since(j.Value.stored.EnqueuedAt))
		ctx = delivery.Begin(ctx, msg)
		if s.topic != "" {
			j.Value.Topic = s.topic
		}
		delivery.SetOrigin(ctx, delivery.Origin{Topic: j.Value.Topic})
		msg.SetContext(ctx)
		err = deliver(msg)
		op.End(ctx, err)
	}

	switch {
	case err == nil:
		j.Outcome = feed.Done
		s.outage.Over()
	case errors.Is(err, errNotHandled) || w.Interrupted():
		j.Outcome = feed.Released
	default:
		j.Outcome, j.Value.failure = feed.Failed, err
		if pgerr.IsOutage(err) {
			// Otherwise the worker would race through the backlog, failing every message.
			w.Pause = s.outage.Failed(err)
		}
	}
}

// screen returns why a message is a dead letter without being delivered.
func (s *subscription) screen(j *job, msg *message.Message) error {
	err := j.Value.Unreadable
	if err == nil && s.config.RequireEnvelope {
		err = requireEnvelope(msg.Metadata)
	}
	if err == nil && isSuspect(j) && j.Value.Attempts >= s.config.MaxDeliveries {
		err = errors.New("its process died or hung, again and again, while handling it")
	}
	return failure.Permanent(err)
}

func requireEnvelope(md message.Metadata) error {
	for _, header := range []string{wire.MessageID, wire.Name, wire.OccurredAt} {
		if md[header] == "" {
			return fmt.Errorf("not an envelope: the %s header is missing", header)
		}
	}
	if _, err := time.Parse(time.RFC3339, md[wire.OccurredAt]); err != nil {
		return fmt.Errorf("not an envelope: the %s header is not an RFC 3339 time", wire.OccurredAt)
	}
	return nil
}

// A message that kills its process cannot be nacked, and a lapsed lease does not
// say which of a batch was to blame, or whether any was. So lapses use no
// attempts. After two in a row a message is a suspect: it runs while no other
// suspect does, and its attempt is counted beforehand and taken back after.
func isSuspect(j *job) bool { return int(j.Claims)-1-j.Value.Settled >= 2 }

// suspects is shared by all subscriptions, as is the process.
var suspects = make(chan struct{}, 1)

func (s *subscription) isolate(w *feed.Work[claim], j *job) (release func(), err error) {
	select {
	case suspects <- struct{}{}:
	case <-w.Stopping:
		return nil, errNotHandled
	case <-w.Context.Done():
		return nil, errNotHandled
	}
	if !s.count(w.Context, j, j.Value.Attempts+1) {
		<-suspects
		return nil, errNotHandled
	}
	return func() {
		// It survived, but the next suspect may kill the process before it is settled.
		s.count(w.Context, j, j.Value.Attempts)
		<-suspects
	}, nil
}

// count records a running message's attempts, and reports whether it could.
func (s *subscription) count(ctx context.Context, j *job, attempts int) bool {
	tally := pgmq.Tally{Attempts: attempts, Settled: j.Value.Settled}
	var matched int64
	b := sidepool.NewBatch()
	feed.Group[claim]{j}.Queue(b, s.sql.Count, pgmq.TallyArgs(tally)...).Exec(sidepool.Affected(&matched))
	return s.side.Send(ctx, b) == nil && matched > 0
}
