package feed

import "time"

// window sizes the prefetch by time, not by count: enough rows to keep each
// worker busy for a short horizon. Quick handlers get large claims, and slow
// ones leave the backlog to other replicas. Jobs that go together are the
// exception: each worker is allowed a full batch of them, however slow.
type window struct {
	workers, maxRows, batch int
	horizon                 time.Duration

	// Moving averages.
	perRow    time.Duration // The work on one row, apart from those that go together.
	perBatch  time.Duration // The work on a full batch of those.
	together  float64       // Their share of the rows claimed.
	roundTrip time.Duration // Of a claim.

	singles int // What depth would be if no jobs went together.
	depth   int // Rows for one worker, or of one key.
}

func (w *window) rows() int { return max(min(w.workers*w.depth, w.maxRows), w.workers) }

// worked records that n rows took d.
func (w *window) worked(n int, d time.Duration, together bool) {
	average, sample := &w.perRow, d/time.Duration(n)
	if together {
		average, sample = &w.perBatch, sample*time.Duration(w.batch)
	}
	// One stall must not shrink the window for long.
	sample = max(min(sample, 2*w.span()), 1)
	if *average == 0 {
		*average = sample
	}
	*average += (sample - *average) * time.Duration(min(n, 16)) / 32
}

// span is the horizon, stretched when the database is far away.
func (w *window) span() time.Duration { return min(max(w.horizon, 4*w.roundTrip), 8*w.horizon) }

// claimed records a claim that took d and got some rows, and resizes the window.
// It grows by steps, since a few quick messages say little about the next thousand.
func (w *window) claimed(d time.Duration, rows, together int) {
	w.roundTrip += (d - w.roundTrip) / 8
	if rows > 0 {
		w.together += (float64(together)/float64(rows) - w.together) * 3 / 4
	}
	singles := w.singles
	if w.perRow > 0 {
		singles = min(1+int(w.span()/w.perRow), 4*singles, w.maxRows)
	}
	w.resize(singles)
}

// resize makes room for as many rows as keep both kinds of job within their bounds.
func (w *window) resize(singles int) {
	w.singles, w.depth = singles, singles
	if w.together > 0 {
		batches := 1
		if w.perBatch > 0 {
			batches += int(w.span() / w.perBatch)
		}
		w.depth = int(min(float64(singles)/(1-w.together), float64(batches*w.batch)/w.together, float64(w.maxRows)))
	}
}
