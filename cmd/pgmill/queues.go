package main

import (
	"cmp"
	"context"

	"github.com/pgmill/pgmill/internal/pgmq"
)

type queuesCmd struct {
	Mend    queuesMendCmd    `cmd:"" help:"Get every pgmq queue into pg_dump, and make pgmq.meta and the tables agree."`
	Release queuesReleaseCmd `cmd:"" help:"Unbind the queue of a service that is gone for good, and let another read it."`
}

type queuesMendCmd struct{}

func (queuesMendCmd) Run(ctx context.Context, e *env) error {
	if err := e.connect(ctx); err != nil {
		return err
	}
	if _, err := pgmq.Check(ctx, e.side()); err != nil {
		return err
	}
	mended, err := pgmq.MendAll(ctx, e.side())
	names := each(mended, pgmq.Queue.String)
	return cmp.Or(e.result(map[string][]string{"mended": names}, func() {
		e.say("Mended %s%s.", counted(len(names), "queue"), when(len(names) > 0, ": "+listed(names)))
	}), err)
}

type queuesReleaseCmd struct {
	Queue given `arg:"" help:"The pgmq queue."`
	consent
}

func (c queuesReleaseCmd) Run(ctx context.Context, e *env) error {
	a, err := e.admin(ctx, quickly)
	name := oneLine(string(c.Queue))
	if err == nil {
		err = c.confirm(ctx, e.terminal, "stop new messages from reaching queue "+name)
	}
	if err == nil {
		err = a.ReleaseQueue(ctx, string(c.Queue))
	}
	if err != nil {
		return err
	}
	return e.result(map[string]given{"released": c.Queue}, func() { e.say("Released queue %s.", name) })
}
