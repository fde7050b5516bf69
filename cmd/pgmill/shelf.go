package main

import (
	"context"
	"iter"
	"slices"
	"strings"
	"time"
)

// entry is a message that waits for an operator.
type entry struct {
	Ref       string            `json:"ref"`
	MessageID string            `json:"messageId"`
	Topic     string            `json:"topic"`
	At        time.Time         `json:"at"`
	Attempts  int               `json:"attempts"`
	Reason    string            `json:"reason"`
	Headers   map[string]string `json:"headers"`
	Payload   []byte            `json:"payloadBase64"`

	// key tells the entry from the others on its shelf.
	key string
}

// ref is what the operator calls an entry.
func ref(shelfName, key string) string { return shelfName + "/" + key }

// filter matches the entries that have all of its non-zero fields.
type filter struct {
	keys                     []string
	messageID, topic, reason string
	before                   time.Time
	// enough, unless zero, is the most matches that will be read.
	enough int
}

func (f filter) matches(e entry) bool {
	return (f.keys == nil || slices.Contains(f.keys, e.key)) &&
		(f.messageID == "" || f.messageID == e.MessageID) && (f.topic == "" || f.topic == e.Topic) &&
		strings.Contains(e.Reason, f.reason) && (f.before.IsZero() || e.At.Before(f.before))
}

// shelf is one store of entries, such as a queue's dead letters.
type shelf interface {
	// page returns entries, oldest first, from a cursor that starts at zero. It
	// may ignore the limit and any part of the filter. next is zero on the last page.
	page(ctx context.Context, f filter, cursor int64, limit int) (entries []entry, next int64, err error)
	// change retries or discards entries, and returns how many left the shelf.
	change(ctx context.Context, do verb, keys []string) (int64, error)
	// batchSize is the most keys to change at once.
	batchSize() int
}

type verb string

const (
	retry   verb = "retry"
	discard verb = "discard"
)

func pick[T any](do verb, toRetry, toDiscard T) T {
	if do == discard {
		return toDiscard
	}
	return toRetry
}

// Pages grow as far as the size of their messages allows. On a table that has
// just filled up, Postgres may well read and sort all of it for each page.
const (
	firstPage = 128
	maxPage   = 32_768
	pageBytes = 32 << 20
)

// matching yields the shelf's entries that match f, oldest first.
func matching(ctx context.Context, s shelf, f filter) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		for cursor, limit := int64(0), firstPage; ; {
			entries, next, err := s.page(ctx, f, cursor, limit)
			if err != nil {
				yield(entry{}, err)
				return
			}
			bytes := 1
			for _, e := range entries {
				bytes += len(e.Payload)
				if f.matches(e) && !yield(e, nil) {
					return
				}
			}
			if cursor = next; next == 0 {
				return
			}
			limit = max(1, min(4*limit, maxPage, pageBytes/(bytes/limit+1)))
		}
	}
}
