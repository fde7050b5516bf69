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

// Room says whether a queue is short of ready work. It is safe for concurrent use.
type Room struct {
	DB *sidepool.Pool
	Of Queue
	// KeyHeader is the consumer's, or empty if it keeps no order.
	KeyHeader string

	mu sync.Mutex // Guards the fields below, and is held during a look.
	// floor is where the ready rows begin, so that a long line behind a failing key
	// is not read again for every batch.
	floor int64
	reset time.Time
}

// A row is ready if it is due and its key is not held by one that waits for a
// retry or for another replica. The held keys are gathered in an object, because
// NOT IN reads them all for each row once they outgrow work_mem.
const readySQL = `
	with held as materialized (
		select jsonb_object_agg({{key}}, true) as keys from {{table}} where {{mine}} and ` + isHeld + ` and {{key}} is not null),
	ready as (
		select msg_id, {{size}} as size from {{table}}
		where msg_id >= $1::bigint and ({{mine}} and vt <= now() and (` + isHeld + `) is not true
			and ((select keys from held) ? ({{key}})) is not true) is true
		order by msg_id limit $2::int)
	select count(*), coalesce(sum(size), 0)::bigint, coalesce(min(msg_id), (select max(msg_id) from {{table}}), 0) from ready`

// AwaitRoom returns once the queue is short of ready work, so that a backlog
// stays in the broker. Rows that are delayed, or wait behind a failing key, take
// up no room.
func (r *Room) AwaitRoom(ctx context.Context) error {
	for pause := firstPause; ; pause = min(2*pause, maxPause) {
		if free, err := r.hasRoom(ctx); free || err != nil {
			return err
		}
		if !retry.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

func (r *Room) hasRoom(ctx context.Context) (bool, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.reset) > floorLife {
		r.floor, r.reset = 0, time.Now()
	}
	key := `null::text`
	if r.KeyHeader != "" {
		key = `nullif(` + feed.KeyIn(r.KeyHeader) + `, '')`
	}
	var rows, bytes int64
	b := sidepool.NewBatch()
	query := strings.NewReplacer("{{table}}", r.Of.Table, "{{mine}}", r.Of.Mine, "{{size}}", r.Of.BodySize, "{{key}}", key).Replace(readySQL)
	b.Queue(query, r.floor, enoughRows).QueryRow(sidepool.Into(&rows, &bytes, &r.floor))
	err := r.DB.Send(ctx, b)
	return err == nil && rows < enoughRows && bytes < enoughBytes, err
}
