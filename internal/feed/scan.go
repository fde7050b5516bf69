package feed

import (
	"context"
	"time"

	"github.com/pgmill/pgmill/internal/backlog"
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

// scanner is the fetcher's place in the table, and its plan for the next scan.
type scanner struct {
	cursor backlog.Cursor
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
	r.outdated = false
	r.mu.Unlock()
	fresh := scanner{behind: true, began: time.Now()}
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

// scan reads on from the cursor, and adds what it finds to the index.
func (r *fetcher[T]) scan(ctx context.Context) error {
	began := time.Now()
	r.mu.Lock()
	limit, roundTrip := min(max(2*r.window.rows(), minScanRows), maxScanRows), r.window.roundTrip
	if r.claims.barren && r.claims.count == 0 && r.behind {
		limit = maxScanRows
	}
	r.claims.barren = true
	mayYield := r.claims.mayYield()
	r.mu.Unlock()

	var found sighting
	for again := true; again; {
		fromStart := r.cursor.High == 0
		s, status, err := r.queryScan(ctx, limit, mayYield)
		if err != nil {
			return err
		}
		if status.epoch != r.status.epoch || status.drawn < r.status.drawn {
			if err := r.enter(ctx, status); err != nil || !fromStart {
				return err
			}
		}
		again = r.cursor.Advance(s.ids, s.writers)
		r.status, r.behind = status, len(s.ids) >= limit
		s.rows, s.distant = append(found.rows, s.rows...), found.distant || s.distant
		found = s
	}
	if !r.caughtUp {
		r.cost += time.Since(began)
		if r.caughtUp = !r.behind; r.caughtUp && r.cost > slowScan {
			r.cursor.Skip(r.wasHigh)
		}
	}
	if err := r.verify(ctx, r.inHand(found.rows), false); err != nil {
		return err
	}
	r.add(found, began)
	r.plan(len(found.rows), roundTrip)
	return nil
}

// inHand returns the jobs that have the ids of rows.
func (r *fetcher[T]) inHand(rows []backlog.Row) (jobs []*Job[T]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, row := range rows {
		if j := r.jobs[row.ID]; j != nil {
			jobs = append(jobs, j)
		}
	}
	return jobs
}

// add puts the rows of a scan in the index.
func (r *fetcher[T]) add(s sighting, began time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.setPaused(r.status.paused)
	if !r.index.Ready() {
		r.claims.ahead = 0
	}
	r.index.High, r.claims.ahead = r.cursor.High, r.claims.ahead+len(s.rows)
	r.index.Distant = r.index.Distant || s.distant
	for _, row := range s.rows {
		if r.jobs[row.ID] != nil {
			continue
		}
		r.index.Add(row, s.now)
		// A new row that is leased already shows that there is another reader.
		if row.Due != 0 && row.Holds && r.caughtUp && r.began.Before(began.Add(-time.Second)) {
			r.claims.contendedUntil = began.Add(contention)
		}
	}
	r.inTheWay = s.saturated && !r.index.Ready()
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
