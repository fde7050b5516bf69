package handlertx

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"
)

// patience is how long the free connection stays free while no handler starts.
const patience = time.Second

// slots bounds the handlers' transactions on one pool to one less than its size.
type slots struct {
	regular, last chan struct{}
	taken         atomic.Int64
}

// slotsByPool is keyed by weak pointers, and forgets a pool that is collected.
var slotsByPool sync.Map

// slotsOf returns the slots that all users of a pool share, or nil if its size is 0 for no limit.
func slotsOf[P any](pool *P, size int) *slots {
	if size == 0 {
		return nil
	}
	ref := weak.Make(pool)
	s, known := slotsByPool.LoadOrStore(ref, &slots{
		regular: make(chan struct{}, max(size-1, 1)), last: make(chan struct{}, min(size-1, 1)),
	})
	if !known {
		runtime.AddCleanup(pool, func(ref weak.Pointer[P]) { slotsByPool.Delete(ref) }, ref)
	}
	return s.(*slots)
}

// take waits for one of s, which release gives back.
func (t *Tx) take(ctx context.Context, s *slots) error {
	if s == nil {
		return nil
	}
	took := func(slot chan struct{}) error {
		s.taken.Add(1)
		t.slots = append(t.slots, slot)
		return nil
	}
	select {
	case s.regular <- struct{}{}:
		return took(s.regular)
	default:
	}
	var last chan struct{}
	for {
		before := s.taken.Load()
		select {
		case s.regular <- struct{}{}:
			return took(s.regular)
		case last <- struct{}{}:
			return took(last)
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(patience):
		}
		// Slow handlers may fill the pool, since a pgx connection can leave it again.
		if last = nil; t.db.sql == nil && s.taken.Load() == before {
			last = s.last
		}
	}
}
