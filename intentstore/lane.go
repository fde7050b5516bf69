package intentstore

import (
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/handlertx"
)

const (
	// A lane claims ahead as much as it gets through in this time, so that quick
	// commands are claimed in batches and slow ones are left to idle instances.
	reserveTime = 50 * time.Millisecond
	maxReserve  = 256
)

// A lane runs a limited number of jobs at once, on the connections of its database.
type lane struct {
	db    *handlertx.DB
	slots chan struct{}

	mu       sync.Mutex // Guards the fields below.
	held     int        // Jobs that wait or run.
	reserve  int
	finished int // Since counted.
	counted  time.Time
	left     time.Time // When the last job finished.
}

func newLane(db *handlertx.DB, size int) *lane {
	return &lane{db: db, slots: make(chan struct{}, size), counted: time.Now()}
}

// room returns how many jobs to claim. It is zero until half the reserve is used.
func (l *lane) room() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if elapsed := time.Since(l.counted); elapsed >= reserveTime {
		l.reserve = min(int(time.Duration(l.finished)*reserveTime/elapsed), maxReserve)
		l.finished, l.counted = 0, time.Now()
	}
	if l.held > cap(l.slots)+l.reserve/2 {
		return 0
	}
	return cap(l.slots) + l.reserve - l.held
}

// active reports whether a job has finished lately.
func (l *lane) active() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.left) < reserveTime
}

// waiting returns how many jobs have no slot.
func (l *lane) waiting() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return max(l.held-cap(l.slots), 0)
}

func (l *lane) admit() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held++
}

func (l *lane) leave() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held--
	l.finished++
	l.left = time.Now()
}
