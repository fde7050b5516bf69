package feed

import (
	"slices"
	"sync/atomic"
	"time"
)

// clock follows the database's clock from behind, in microseconds.
type clock struct{ offset atomic.Int64 }

var (
	started = time.Now()
	never   = started.Add(100 * 365 * 24 * time.Hour)
)

func (c *clock) set(now int64) { c.offset.Store(now - time.Since(started).Microseconds()) }
func (c *clock) now() int64    { return c.offset.Load() + time.Since(started).Microseconds() }

// local converts a time of the database's, where zero means never.
func (c *clock) local(at int64) time.Time {
	if at == 0 {
		return never
	}
	return started.Add(time.Duration(at-c.offset.Load()) * time.Microsecond)
}

func earliest(times ...time.Time) time.Time { return slices.MinFunc(times, time.Time.Compare) }
func latest(times ...time.Time) time.Time   { return slices.MaxFunc(times, time.Time.Compare) }
