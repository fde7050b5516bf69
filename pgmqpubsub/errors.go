package pgmqpubsub

import "errors"

// Errors to match with errors.Is, besides those of package pgmill.
var (
	// ErrNotInstalled means that the database has no pgmq.
	ErrNotInstalled = errors.New("pgmqpubsub: pgmq is not installed")
	// ErrTooOld means that the database's pgmq has no message headers.
	ErrTooOld = errors.New("pgmqpubsub: pgmq is too old")
	// ErrNoTopics means that the database's pgmq cannot route by topic.
	ErrNoTopics = errors.New("pgmqpubsub: pgmq has no topics")
	// ErrQueueMissing means that a queue does not exist and was not created.
	ErrQueueMissing = errors.New("pgmqpubsub: queue does not exist")
	// ErrUnrouted means that no queue is bound to the topic, under [RefuseUnrouted].
	ErrUnrouted = errors.New("pgmqpubsub: no queue is bound to the topic")
)
