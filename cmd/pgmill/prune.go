package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

type pruneCmd struct {
	What      string `arg:"" enum:"archives,sent,inbox" help:"One of: archives (acked pgmq messages, never dead letters), sent (delivered outbox rows), inbox (marks of applied messages)."`
	OlderThan age    `required:"" placeholder:"AGE" help:"Such as 12h or 30d."`
	Queue     given  `placeholder:"NAME" help:"Only this queue's archive."`
	consent
}

// pruner deletes one kind of record from a queue or a schema.
type pruner struct {
	noun, warning string
	prune         func(ctx context.Context, e *env, place string, older time.Duration) (int64, error)
}

var pruners = map[string]pruner{
	"archives": {"archived message", "", func(ctx context.Context, e *env, queue string, older time.Duration) (int64, error) {
		return pgmqpubsub.NewAdmin(e.pool).PruneArchives(ctx, older, queue)
	}},
	"sent": {"sent row", "", func(ctx context.Context, e *env, schema string, older time.Duration) (int64, error) {
		outbox, err := outboxforwarder.NewAdmin(e.pool, schema)
		if err != nil {
			return 0, err
		}
		return outbox.PruneSent(ctx, older)
	}},
	"inbox": {"inbox mark", ", after which a repeat of their messages is applied again", func(ctx context.Context, e *env, schema string, older time.Duration) (int64, error) {
		inbox, err := inboxmiddleware.NewInbox(e.pool, inboxmiddleware.Config{Schema: schema, Service: cmp.Or(e.config.Inbox.Service, e.config.Service)}, nil)
		if err != nil {
			return 0, err
		}
		defer inbox.Close()
		return inbox.Prune(ctx, older)
	}},
}

func (c pruneCmd) Run(ctx context.Context, e *env) error {
	p, older := pruners[c.What], time.Duration(c.OlderThan)
	if err := e.connect(ctx); err != nil {
		return err
	}
	names, err := c.places(ctx, e)
	if err != nil {
		return err
	}
	action := fmt.Sprintf("delete %ss older than %v from %s%s", p.noun, older, listed(names), p.warning)
	if err := c.confirm(ctx, e.terminal, action); err != nil {
		return err
	}
	var deleted int64
	var errs []error
	for _, name := range names {
		stop := e.progress(func() string { return "Pruning " + oneLine(name) })
		n, err := p.prune(ctx, e, name, older)
		stop()
		if deleted, errs = deleted+n, append(errs, err); ctx.Err() != nil {
			break
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("deleted only %s: %w", counted(deleted, p.noun), err)
	}
	return e.result(map[string]int64{"deleted": deleted}, func() { e.say("Deleted %s.", counted(deleted, p.noun)) })
}

// places returns the queues or the schemas to prune.
func (c pruneCmd) places(ctx context.Context, e *env) (names []string, err error) {
	switch {
	case c.What != "archives" && c.Queue != "":
		return nil, usage("--queue applies only to archives")
	case c.What != "archives":
		return e.ownSchemas(ctx)
	case len(e.flags.Schema) > 0:
		return nil, usage("--schema does not apply to pgmq's archives")
	}
	if _, err := pgmq.Check(ctx, e.side()); err != nil {
		return nil, err
	}
	if queue := cmp.Or(string(c.Queue), e.ownQueue()); queue != "" {
		return []string{queue}, nil
	}
	queues, err := pgmq.Survey(ctx, e.side())
	for _, q := range queues {
		if q.Archive && q.Queue != pgmq.Unrouted {
			names = append(names, q.Queue.String())
		}
	}
	return names, err
}

func listed(names []string) string {
	if len(names) == 0 {
		return "this database"
	}
	return oneLine(strings.Join(names, ", "))
}
