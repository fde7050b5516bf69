package console

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pgmill/pgmill/admin"
)

const (
	// The charts show so much, in samples that are at least so far apart.
	chartSpan, sampleGap = 10 * time.Minute, 2 * time.Second
	// longestGap is how long nobody may look before the charts start afresh.
	longestGap = 2 * time.Minute
)

// history keeps the latest overviews for the charts. They are those that pages
// asked for, so a console that nobody looks at costs the database nothing.
type history struct {
	mu      sync.Mutex
	samples []sample
}

type sample struct {
	at       time.Time
	total    load
	backlogs map[placeKey]int64 // Only those that are not zero.
}

type placeKey struct {
	store        admin.Store
	schema, name string
}

func keyOf(p admin.Place) placeKey { return placeKey{p.Store, p.Schema, p.Name} }

// load adds up places.
type load struct {
	Backlog, SetAside, Scheduled int64
	Oldest                       time.Duration
}

func (l *load) add(p admin.Place) {
	l.Backlog, l.Scheduled, l.Oldest = l.Backlog+p.Backlog(), l.Scheduled+p.Counts[admin.Scheduled], max(l.Oldest, p.Oldest)
	for _, state := range admin.Discard.States() {
		l.SetAside += p.Counts[state]
	}
}

// add returns the samples so far, of which o's is the last.
func (h *history) add(o admin.Overview) []sample {
	latest := sample{at: o.At, backlogs: map[placeKey]int64{}}
	for _, p := range o.Places {
		if latest.total.add(p); p.Backlog() > 0 {
			latest.backlogs[keyOf(p)] = p.Backlog()
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if n := len(h.samples); n > 0 && o.At.Sub(h.samples[n-1].at).Abs() > longestGap {
		h.samples = nil
	}
	h.samples = slices.DeleteFunc(h.samples, func(s sample) bool { return o.At.Sub(s.at) > chartSpan })
	all := append(slices.Clone(h.samples), latest)
	if n := len(h.samples); n == 0 || o.At.Sub(h.samples[n-1].at) >= sampleGap {
		h.samples = append(h.samples, latest)
	}
	return all
}

// chart returns the points of a line in a box of 100 by 30, with zero at the
// bottom. A single sample makes a level line.
func chart(samples []sample, value func(sample) int64) string {
	first, last := samples[0], samples[len(samples)-1]
	top := int64(1)
	for _, s := range samples {
		top = max(top, value(s))
	}
	var points []string
	plot := func(x float64, s sample) {
		points = append(points, fmt.Sprintf("%.1f,%.1f", x, 29-22*float64(value(s))/float64(top)))
	}
	plot(0, first)
	if whole := last.at.Sub(first.at); whole > 0 {
		for _, s := range samples[1 : len(samples)-1] {
			plot(100*float64(s.at.Sub(first.at))/float64(whole), s)
		}
	}
	plot(100, last)
	return strings.Join(points, " ")
}
