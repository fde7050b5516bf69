package feed

import "time"

// window sizes the prefetch by time, not by count: enough rows to keep each
// worker busy for a short horizon. Quick handlers get large batches, and slow
// ones leave the backlog to other replicas.
type window struct {
	workers, maxRows int
	horizon          time.Duration

	perRow    time.Duration // Moving average of the work on one row.
	roundTrip time.Duration // Moving average of a claim.
	depth     int           // Rows for one worker, or of one key.
}

func (w *window) rows() int { return max(min(w.workers*w.depth, w.maxRows), w.workers) }

// worked records that n rows took d.
func (w *window) worked(n int, d time.Duration) {
	// One stall must not shrink the window for long.
	sample := max(min(d/time.Duration(n), 2*w.span()), 1)
	if w.perRow == 0 {
		w.perRow = sample
	}
	w.perRow += (sample - w.perRow) * time.Duration(min(n, 16)) / 32
}

// span is the horizon, stretched when the database is far away.
func (w *window) span() time.Duration { return min(max(w.horizon, 4*w.roundTrip), 8*w.horizon) }

// claimed records a claim that took d, and resizes the window. It grows by
// steps, since a few quick messages say little about the next thousand.
func (w *window) claimed(d time.Duration) {
	w.roundTrip += (d - w.roundTrip) / 8
	if w.perRow > 0 {
		w.depth = min(1+int(w.span()/w.perRow), 4*w.depth, w.maxRows)
	}
}
