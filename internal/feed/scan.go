package feed

import (
	"context"
	"errors"
	"time"

	"github.com/pgmill/pgmill/internal/backlog"
	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/wake"
)

const (
	// A scan reads ahead by two windows, so that it never keeps workers waiting for
	// long. If that finds nothing to claim, the next one reads the most.
	minScanRows, maxScanRows = 512, 8192
	// After a hint or a find, the table is scanned again at growing intervals
	// for as long as a writer may keep quiet about what it adds.
	firstFollowUp = 3 * time.Millisecond
	// In a steady stream scans spread out, and so claims grow: to some round trips
	// of a claim, which lengthen when the database is busy.
	spacingTrips = 8
	maxSpacing   = 50 * time.Millisecond
	// Starting over takes at most this share of the time, and comes at least this often.
	resetShare    = 50
	maxResetEvery = farAhead / 2
	// Rows that are delayed by more than this are left for a later start to find.
	farAhead = 10 * time.Minute
	// A scan from the start that takes this long has waded through dead rows.
	slowScan = 5 * time.Millisecond
)

var errReplaced = errors.New("the table was replaced, and handlers of its old rows are still running")

// scanner is the fetcher's place in the table, and its plan for the next scan.
type scanner struct {
	cursor backlog.Cursor
	table  uint32
	behind bool // The last scan stopped short of the table's end.

	scanAt, scanAfter time.Time
	followUp, spacing time.Duration

	// About the scan from the start.
	began    time.Time
	cost     time.Duration
	caughtUp bool
	wasHigh  int64
}

// startOver forgets what is known of the table. That finds whatever changed
// behind the cursor: a delay that was shortened, a row put back by hand. After
// an error nothing is trusted, as a failover can even take ids back.
func (r *fetcher[T]) startOver(trusted bool) {
	// A new scan would take the rows of a claim on its way for unclaimed.
	r.awaitClaims()
	r.mu.Lock()
	r.index.Reset()
	r.mu.Unlock()
	fresh := scanner{table: r.table, behind: true, began: time.Now()}
	if trusted {
		fresh.wasHigh, fresh.followUp = max(r.cursor.High, r.wasHigh), r.followUp
	}
	r.scanner = fresh
}

func (s *scanner) resetAt() time.Time {
	return s.began.Add(min(max(wake.SweepEvery, resetShare*s.cost), maxResetEvery))
}

func (s *scanner) woken(hinted bool) {
	if s.scanAt = (time.Time{}); hinted {
		s.followUp = firstFollowUp
	}
}

func (r *fetcher[T]) scan(ctx context.Context) error {
	began := time.Now()
	var rows []backlog.Row
	var now int64
	r.mu.Lock()
	limit, roundTrip := min(max(2*r.window.rows(), minScanRows), maxScanRows), r.window.roundTrip
	if r.claims.barren && r.claims.count == 0 && r.behind {
		limit = maxScanRows
	}
	r.claims.barren = true
	wary, rushing, distant := r.claims.wary(), false, false
	r.mu.Unlock()
	for again := true; again; {
		high := r.cursor.High
		s, err := r.queryScan(ctx, &r.cursor, limit, r.behind, wary)
		if err != nil {
			return err
		}
		if s.table != r.table {
			if err := r.replace(s.table); err != nil || high != 0 {
				return err
			}
		}
		again = r.cursor.Advance(s.ids, s.writers)
		r.behind = len(s.ids) >= limit
		rows, now, rushing = append(rows, s.rows...), s.now, s.rushing
		distant = distant || s.distant
	}
	if !r.caughtUp {
		r.cost += time.Since(began)
		if r.caughtUp = !r.behind; r.caughtUp && r.cost > slowScan {
			r.cursor.Skip(r.wasHigh)
		}
	}

	r.mu.Lock()
	if !r.index.Ready() {
		r.claims.ahead = 0
	}
	r.index.High, r.claims.ahead = r.cursor.High, r.claims.ahead+len(rows)
	r.index.Distant = r.index.Distant || distant
	for _, row := range rows {
		if r.jobs[row.ID] != nil {
			continue
		}
		r.index.Add(row, now)
		if row.Due != 0 && row.Holds && r.caughtUp && r.began.Before(began.Add(-time.Second)) {
			r.claims.contendedUntil = began.Add(contention)
		}
	}
	r.inTheWay = rushing && !r.index.Ready()
	r.mu.Unlock()
	r.plan(len(rows), roundTrip)
	return nil
}

// replace moves to a table that was dropped and made again, whose ids start over.
func (r *fetcher[T]) replace(table uint32) error {
	r.awaitClaims()
	r.abort(lease.ErrLost)
	r.mu.Lock()
	busy := len(r.jobs) > 0
	r.mu.Unlock()
	if busy {
		return errReplaced
	}
	r.table = table
	r.startOver(false)
	return nil
}

func (s *scanner) plan(found int, roundTrip time.Duration) {
	now := time.Now()
	if found > 0 {
		s.followUp = firstFollowUp
	}
	if s.spacing = min(s.spacing+roundTrip, spacingTrips*roundTrip, maxSpacing); found < 2 || s.behind {
		s.spacing = 0
	}
	s.scanAfter = now.Add(s.spacing)
	switch {
	case s.behind:
		s.scanAt = now
	case s.followUp > 0:
		s.scanAt = now.Add(s.followUp)
		if s.followUp > wake.NotifyEvery {
			s.followUp = 0
		}
		s.followUp *= 3
	case s.cursor.Open():
		// The shared poll only sees rows above the cursor.
		s.scanAt = now.Add(wake.PollEvery)
	default:
		s.scanAt = never
	}
}
