// Package keyed orders work so that different keys run side by side and each
// key runs in order.
package keyed

import (
	"slices"

	"github.com/pgmill/pgmill/internal/minheap"
)

// maxPassed bounds the keys that Take passes over while it fills a batch.
const maxPassed = 256

// Queue holds work that waits for a worker. It does no locking of its own. The
// zero Queue is empty.
type Queue[K comparable, T any] struct {
	lanes map[K]*lane[T]
	ready minheap.Heap[*lane[T]]
	size  int
}

type lane[T any] struct {
	waiting []ranked[T]
	running int
}

type ranked[T any] struct {
	rank int64
	work T
}

// Len returns how much work is waiting.
func (q *Queue[K, T]) Len() int { return q.size }

// Ready reports whether Take has something to give.
func (q *Queue[K, T]) Ready() bool {
	// Drop leaves emptied lanes in the heap.
	for q.ready.Len() > 0 {
		if _, l := q.ready.Peek(); len(l.waiting) > 0 {
			return true
		}
		q.ready.Pop()
	}
	return false
}

// Push adds work behind the earlier work of its key. Among keys, the lowest
// rank goes first. Work that needs no order gets a key of its own.
func (q *Queue[K, T]) Push(key K, rank int64, work T) {
	l := q.lanes[key]
	if l == nil {
		if q.lanes == nil {
			q.lanes = map[K]*lane[T]{}
		}
		l = &lane[T]{}
		q.lanes[key] = l
		q.ready.Push(rank, l)
	}
	l.waiting = append(l.waiting, ranked[T]{rank, work})
	q.size++
}

// Take appends up to limit pieces of work for one worker, who does them in
// order and calls Done for each. Until then their keys go to nobody else, so it
// takes as few keys as it can.
func (q *Queue[K, T]) Take(dst []T, limit int) []T { return q.TakeTogether(dst, limit, nil) }

// TakeTogether is Take, except that work for which together reports false goes alone.
func (q *Queue[K, T]) TakeTogether(dst []T, limit int, together func(T) bool) []T {
	var passed []*lane[T]
	for first := len(dst); limit > 0 && len(passed) < maxPassed && q.Ready(); {
		_, l := q.ready.Pop()
		n := min(limit, len(l.waiting))
		if together != nil {
			if single := slices.IndexFunc(l.waiting[:n], func(r ranked[T]) bool { return !together(r.work) }); single >= 0 {
				n = single
			}
		}
		if n == 0 && len(dst) > first {
			passed = append(passed, l)
			continue
		}
		if n == 0 {
			n, limit = 1, 1
		}
		for _, r := range l.waiting[:n] {
			dst = append(dst, r.work)
		}
		clear(l.waiting[:n])
		l.waiting, l.running = l.waiting[n:], n
		q.size -= n
		limit -= n
	}
	for _, l := range passed {
		q.ready.Push(l.waiting[0].rank, l)
	}
	return dst
}

// Running reports whether some of a key's work has been taken and has not ended.
func (q *Queue[K, T]) Running(key K) bool {
	l := q.lanes[key]
	return l != nil && l.running > 0
}

// Done reports that one piece of a key's taken work has ended.
func (q *Queue[K, T]) Done(key K) {
	l := q.lanes[key]
	switch l.running--; {
	case l.running > 0:
	case len(l.waiting) > 0:
		q.ready.Push(l.waiting[0].rank, l)
	default:
		delete(q.lanes, key)
	}
}

// Drop removes and returns the waiting work of a key.
func (q *Queue[K, T]) Drop(key K) []T {
	l := q.lanes[key]
	if l == nil {
		return nil
	}
	dropped := make([]T, len(l.waiting))
	for i, r := range l.waiting {
		dropped[i] = r.work
	}
	l.waiting = nil
	q.size -= len(dropped)
	if l.running == 0 {
		delete(q.lanes, key)
	}
	return dropped
}
