package backlog

import (
	"math"
	"slices"
)

// Span is a range of ids, both ends included.
type Span struct{ From, To int64 }

// Cursor is a reader's place in a table whose ids are drawn in one order and
// committed in another.
//
// It moves to the highest id seen and remembers the gaps below. A gap can only
// be filled by a transaction that was writing to the table when the gap was
// found. So it is read again each time one of those writers ends, and forgotten
// after the last. A long transaction elsewhere delays nothing, and even one that
// writes to this table costs no reads while it is open.
type Cursor struct {
	// High is the highest id seen.
	High int64
	gaps []gaps
}

// gaps are spans that wait for the same writers.
type gaps struct {
	spans   []Span
	writers []string // Nil while not known.
	due     bool     // The next scan must cover the spans.
}

// Open reports whether any gap may still be filled. If so, the next scan must
// report the table's writers.
func (c *Cursor) Open() bool { return len(c.gaps) > 0 }

// Due returns the spans that the next scan must cover besides ids above High.
func (c *Cursor) Due() (spans []Span) {
	for _, g := range c.gaps {
		if g.due {
			spans = append(spans, g.spans...)
		}
	}
	return spans
}

// Advance records a scan: the ids it found, in order, and the transactions that
// were writing to the table just after its snapshot (nil if it did not ask).
//
// It reports whether a gap that the scan did not cover may have been filled. The
// rows found must then wait for another scan, lest they overtake one in that gap.
func (c *Cursor) Advance(ids []int64, writers []string) (again bool) {
	var open []gaps
	for _, g := range c.gaps {
		scanned := g.due
		if scanned {
			g.spans = without(g.spans, ids)
			if len(g.spans) == 0 || g.writers != nil && len(g.writers) == 0 {
				continue
			}
		}
		left := append([]string{}, writers...)
		if g.writers != nil {
			left = slices.DeleteFunc(left, func(w string) bool { return !slices.Contains(g.writers, w) })
		}
		g.due = g.writers == nil || len(left) < len(g.writers)
		g.writers = left
		again = again || g.due && !scanned
		// Behind a long writer, gaps would otherwise pile up scan by scan.
		if last := len(open) - 1; last >= 0 && !g.due && !open[last].due && slices.Equal(open[last].writers, left) {
			open[last].spans = append(open[last].spans, g.spans...)
		} else {
			open = append(open, g)
		}
	}
	c.gaps = open
	if len(ids) > 0 {
		c.move(ids[len(ids)-1], ids, writers)
	}
	return again
}

// Skip moves on to an id that is known to have been drawn.
func (c *Cursor) Skip(to int64) { c.move(to, nil, nil) }

func (c *Cursor) move(to int64, found []int64, writers []string) {
	if to <= c.High {
		return
	}
	if spans := without([]Span{{c.High + 1, to}}, found); len(spans) > 0 {
		c.gaps = append(c.gaps, gaps{spans: spans, writers: writers, due: true})
	}
	c.High = to
}

// without returns what is left of spans when the sorted ids are taken out.
func without(spans []Span, ids []int64) (left []Span) {
spans:
	for _, s := range spans {
		i, _ := slices.BinarySearch(ids, s.From)
		for ; i < len(ids) && ids[i] <= s.To; i++ {
			if ids[i] > s.From {
				left = append(left, Span{s.From, ids[i] - 1})
			}
			if ids[i] == math.MaxInt64 {
				continue spans
			}
			s.From = ids[i] + 1
		}
		if s.From <= s.To {
			left = append(left, s)
		}
	}
	return left
}
