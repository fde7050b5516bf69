package queue

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

const (
	// A queue with this much ready work has enough.
	enoughRows, enoughBytes = 4000, 64 << 20
	// A full queue is looked at again after a pause that doubles between these.
	firstPause, maxPause = 10 * time.Millisecond, 500 * time.Millisecond
	// floorLife is how long a floor is trusted. The keys below it may have come free.
	floorLife = 2 * time.Second
)

// room remembers where a queue's ready rows begin, so that a long line behind a
// failing key is not read again for every batch.
type room struct {
	mu    sync.Mutex
	floor int64
	reset time.Time
}

// A row is ready if it is due and its key is not held by one that waits for a
// retry or for another replica.
const readySQL = `
	with held as materialized (select {{key}} as key from {{schema}}.queue where service = $1::text and ` + isHeld + `),
	ready as (
		select msg_id, octet_length(message) as size from {{schema}}.queue
		where msg_id >= $2::bigint and (service = $1::text and vt <= now() and not ` + isHeld + `
			and coalesce({{key}} not in (select key from held where key is not null), true)) is true
		order by msg_id limit $3::int)
	select count(*), coalesce(sum(size), 0)::bigint, coalesce(min(msg_id), (select max(msg_id) from {{schema}}.queue), 0) from ready`

// AwaitRoom returns once the queue is short of ready work, so that a backlog
// stays in the broker. Rows that are delayed, or wait behind a failing key, take
// up no room.
func (w *Writer) AwaitRoom(ctx context.Context) error {
	for pause := firstPause; ; pause = min(2*pause, maxPause) {
		if free, err := w.HasRoom(ctx); free || err != nil {
			return err
		}
		if !retry.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

// HasRoom is one look of AwaitRoom.
func (w *Writer) HasRoom(ctx context.Context) (bool, error) {
	r := &w.room
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.reset) > floorLife {
		r.floor, r.reset = 0, time.Now()
	}
	key := `null::text`
	if w.KeyHeader != "" {
		key = `nullif(` + feed.KeyIn(w.KeyHeader) + `, '')`
	}
	var rows, bytes int64
	b := sidepool.NewBatch()
	b.Queue(strings.ReplaceAll(w.schema.SQL(readySQL), "{{key}}", key), w.service, r.floor, enoughRows).QueryRow(sidepool.Into(&rows, &bytes, &r.floor))
	err := w.side.Send(ctx, b)
	return err == nil && rows < enoughRows && bytes < enoughBytes, err
}
