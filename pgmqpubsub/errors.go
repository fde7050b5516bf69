package pgmqpubsub

import (
	"errors"

	"github.com/pgmill/pgmill/internal/pgmq"
)

// Errors to match with errors.Is, besides those of package pgmill.
var (
	// ErrNotInstalled means that the database has no pgmq.
	ErrNotInstalled = pgmq.ErrNotInstalled
	// ErrTooOld means that the database's pgmq has no message headers.
	ErrTooOld = pgmq.ErrTooOld
	// ErrUnusable means that a queue is partitioned, is not shaped as pgmq makes
	// it, or is closed to this role by grants or row-level security.
	ErrUnusable = pgmq.ErrUnusable
	// ErrQueueMissing means that a queue does not exist and was not created.
	ErrQueueMissing = pgmq.ErrQueueMissing
	// ErrQueueTaken means that a transport was told to read another service's queue.
	ErrQueueTaken = pgmq.ErrQueueTaken
	// ErrUnrouted means that no queue is bound to the topic, under [RefuseUnrouted].
	ErrUnrouted = errors.New("pgmqpubsub: no queue is bound to the topic")
	// ErrNoTopics is never returned.
	//
	// Deprecated: topics work on every pgmq that the package supports.
	ErrNoTopics = errors.New("pgmqpubsub: pgmq has no topics")
)
