package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/transport"
)

// width times each interface once on each of several shapes, with no peer.
func width(b *bench, name string) error {
	shapes := []struct {
		name string
		shape
		share float64 // Of the usual number of messages.
	}{
		{"16B", shape{16, 1000, 0}, 1}, {"4KB", shape{4096, 1000, 0}, 0.25}, {"1MB", shape{1 << 20, 1000, 0}, 0},
		{"one-key", shape{256, 1, 0}, 0.5}, {"no-key", shape{256, 0, 0}, 1}, {"1ms-away", shape{256, 1000, time.Millisecond}, 0.25},
	}
	sides := []side{
		{name: "publish", messages: 40_000, play: publish(64, 1)}, {name: "cqrs-bus", messages: 8000, play: busWrite},
		{name: "database/sql", messages: 8000, play: sqlWrite}, {name: "drain", messages: 50_000, play: drain(1)},
		{name: "forward", messages: 50_000, play: forwardToPgmq}, {name: "command", messages: 50_000, play: forwardByCommand},
		{name: "inbox", messages: 8000, play: inbox(false)}, {name: "intents", messages: 4000, play: intents},
		{name: "batch-handler", messages: 20_000, play: inboxBatch}, {name: "await", messages: 2000, play: awaiting},
		{name: "every-replica", messages: 4000, play: everyReplica},
	}
	for _, name := range transport.Names() {
		sides = append(sides, side{name: name, messages: 4000, play: endToEnd(name, oneByOne)})
	}
	for _, s := range sides {
		if !b.wants(s.name) {
			continue
		}
		line := name + " " + s.name
		for _, sh := range shapes {
			sized := s
			sized.messages = max(int(float64(s.messages)*sh.share), 48)
			rate, err := b.play(sized, sh.shape)
			if err != nil {
				return fmt.Errorf("%s, %s: %w", s.name, sh.name, err)
			}
			line += fmt.Sprintf(" %s=%.0f/s", sh.name, rate)
		}
		fmt.Println(line)
	}
	return nil
}

type event struct {
	Body json.RawMessage `json:"body"`
}

// busWrite is outboxWrite through a cqrs event bus.
func busWrite(t *trial) {
	pool, events := t.pool(writers), envelopemarshal.MustNew(envelopemarshal.Contract[event]("bench.event", 1))
	bus := must(cqrs.NewEventBusWithConfig(t.outbox(pool), cqrs.EventBusConfig{
		Marshaler: events, GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return topic, nil },
	}))(t)
	t.timed(func() {
		t.spread(writers, t.n, func(i int) error {
			return pgmill.InTx(t.ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
				must(tx.Exec(ctx, insertOrder, fmt.Sprint(i)))(t)
				return bus.Publish(ctx, event{t.bodies[i%len(t.bodies)]})
			})
		})
	})
	t.expect(`select count(*) from pgmill.outbox`)
}

// sqlWrite is outboxWrite in a database/sql transaction.
func sqlWrite(t *trial) {
	db, pub := t.sqlDB(writers), t.outbox(t.pool(1))
	t.timed(func() {
		t.spread(writers, t.n, func(i int) error {
			tx, msg := must(db.BeginTx(t.ctx, nil))(t), t.message(i)
			must(tx.ExecContext(t.ctx, insertOrder, msg.UUID))(t)
			msg.SetContext(pgmill.WithSQLTx(t.ctx, tx))
			t.check(pub.Publish(topic, msg))
			return tx.Commit()
		})
	})
	t.expect(`select count(*) from pgmill.outbox`)
}

// forwardCommand builds `pgmill forward`, and returns it unstarted.
func (t *trial) forwardCommand() *exec.Cmd {
	dir := must(os.MkdirTemp("", "pgmill-bench"))(t)
	t.later(func() { _ = os.RemoveAll(dir) })
	binary := filepath.Join(dir, "pgmill")
	build := exec.CommandContext(t.ctx, "go", "build", "-C", "..", "-o", binary, "./cmd/pgmill")
	build.Stderr = os.Stderr
	t.check(build.Run())
	forward := exec.CommandContext(t.ctx, binary, "forward", "--database-url", t.url)
	forward.Env = append(os.Environ(), "PGMILL_PGMQ_PUBLISHER_QUEUE="+topic)
	forward.Cancel = func() error { return forward.Process.Signal(syscall.SIGTERM) }
	return forward
}

// forwardByCommand is forwardToPgmq with the command, its start included.
func forwardByCommand(t *trial) {
	forward := t.forwardCommand()
	t.fillOutbox()
	t.timed(func() {
		t.check(forward.Start())
		t.untilForwarded()
	})
	t.check(errors.Join(forward.Cancel(), forward.Wait()))
	t.expectQueued()
}
