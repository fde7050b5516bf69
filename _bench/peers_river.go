package main

import (
	"context"
	"encoding/json"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

type riverArgs struct {
	Body    json.RawMessage  `json:"body"`
	Headers message.Metadata `json:"headers"`
}

func (riverArgs) Kind() string { return topic }

func (a riverArgs) id() string { return a.Headers["messageId"] }

func argsOf(msg *message.Message) riverArgs {
	return riverArgs{json.RawMessage(msg.Payload), msg.Metadata}
}

func (t *trial) river(pool *pgxpool.Pool, maxWorkers int, work func(context.Context, *river.Job[riverArgs]) error) *river.Client[pgx.Tx] {
	driver, logger := riverpgxv5.New(pool), slog.New(slog.DiscardHandler)
	must(must(rivermigrate.New(driver, &rivermigrate.Config{Logger: logger}))(t).Migrate(t.ctx, rivermigrate.DirectionUp, nil))(t)
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(work))
	client := must(river.NewClient(driver, &river.Config{
		Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: maxWorkers}}, Workers: workers,
		FetchCooldown: time.Millisecond, FetchPollInterval: 10 * time.Millisecond, Logger: logger,
	}))(t)
	t.later(func() { _ = client.StopAndCancel(context.Background()) })
	return client
}

// finishRiver stops the client, which records the last completions at once.
func (t *trial) finishRiver(client *river.Client[pgx.Tx], c *tally) {
	c.wait()
	t.check(client.Stop(t.ctx))
}

const riverCompleted = `select count(*) from river_job where state = 'completed'`

func riverDrain(t *trial) {
	c := t.tally(false)
	client := t.river(t.pool(8), 2000, func(_ context.Context, job *river.Job[riverArgs]) error {
		c.add(job.Args.id())
		return nil
	})
	t.inBatches(t.n, func(msgs []*message.Message) error {
		jobs := make([]river.InsertManyParams, len(msgs))
		for i, msg := range msgs {
			jobs[i].Args = argsOf(msg)
		}
		_, err := client.InsertManyFast(t.ctx, jobs)
		return err
	})
	t.timed(func() {
		t.check(client.Start(t.ctx))
		t.finishRiver(client, c)
	})
	t.expect(riverCompleted)
}

// riverIntents completes a job in the transaction of its insert, as pgmill does,
// or else afterwards in River's batches, which can repeat the insert after a crash.
func riverIntents(together bool) func(*trial) {
	return func(t *trial) {
		pool, c := t.pool(2*writers), t.tally(false)
		client := t.river(pool, 100, func(ctx context.Context, job *river.Job[riverArgs]) (err error) {
			if together {
				err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
					if _, err := tx.Exec(ctx, insertEffect, job.Args.id()); err != nil {
						return err
					}
					_, err := river.JobCompleteTx[*riverpgxv5.Driver](ctx, tx, job)
					return err
				})
			} else {
				_, err = pool.Exec(ctx, insertEffect, job.Args.id())
			}
			if err == nil {
				c.add(job.Args.id())
			}
			return err
		})
		t.check(client.Start(t.ctx))
		t.timed(func() {
			t.spread(writers, t.n, func(i int) error {
				_, err := client.Insert(t.ctx, argsOf(t.message(i)), nil)
				return err
			})
			t.finishRiver(client, c)
		})
		t.expect(riverCompleted)
		t.expectEffects()
	}
}
