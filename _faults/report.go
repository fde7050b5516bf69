package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// Report is what a run did and found.
type Report struct {
	findings
	seed     uint64
	took     time.Duration
	faults   map[*kind]int
	messages int
	// forfeited counts messages that a broker had handed to a primary which was then lost with them.
	forfeited int
	// These describe a few of the findings.
	examples     []string
	lastSetAside string
	// slowest is the longest that work outside each kind of fault took to move.
	slowest      map[*kind]time.Duration
	slowestDrain time.Duration
	outages      []outage
	gauges       []gauge
	// failure is why the run did not get to its end: work stalled, or a replica died.
	failure error
}

// An outage is a time without a server, and the most noise that any one replica made in it.
type outage struct {
	kind   *kind
	length time.Duration
	noise
}

// A replica may report each piece of work that an outage interrupts. After that it must calm down.
const (
	burstLines, linesPerSecond = 500, 20
	burstDials, dialsPerSecond = 500, 50
)

func (o outage) check() error {
	seconds := o.length.Seconds()
	if float64(o.lines) > burstLines+linesPerSecond*seconds || float64(o.dials) > burstDials+dialsPerSecond*seconds {
		return fmt.Errorf("no backoff: %s", o)
	}
	return nil
}

func (o outage) String() string {
	return fmt.Sprintf("%s of %.1f s: at most %d log lines and %d dials of Postgres from one replica", o.kind, o.length.Seconds(), o.lines, o.dials)
}

// A gauge is measured after each round, and should stay flat.
type gauge struct {
	name   string
	slack  float64
	values []float64
}

func (g gauge) check() error {
	half := (len(g.values) + 1) / 2
	if early, late := slices.Max(g.values[:half]), slices.Max(g.values); late > 1.5*early+g.slack {
		return fmt.Errorf("not flat: %s grew from %.1f to %.1f", g.name, early, late)
	}
	return nil
}

func (r *Report) record(name string, slack, value float64) {
	i := slices.IndexFunc(r.gauges, func(g gauge) bool { return g.name == name })
	if i < 0 {
		i, r.gauges = len(r.gauges), append(r.gauges, gauge{name: name, slack: slack})
	}
	r.gauges[i].values = append(r.gauges[i].values, value)
}

// Err returns all that was wrong, or nil if every promise held.
func (r *Report) Err() error {
	problems := []error{r.failure}
	if r.findings != (findings{}) {
		problems = append(problems, fmt.Errorf("broken promises: %+v", r.findings))
		for _, example := range r.examples {
			problems = append(problems, errors.New(example))
		}
	}
	if r.setAside > 0 {
		problems = append(problems, errors.New(r.lastSetAside))
	}
	for _, o := range r.outages {
		problems = append(problems, o.check())
	}
	for _, g := range r.gauges {
		problems = append(problems, g.check())
	}
	return errors.Join(problems...)
}

// String returns the figures. The last line sums them up.
func (r *Report) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "seed %d, %s\n\n", r.seed, r.took.Round(time.Second))
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, k := range kinds {
		fmt.Fprintf(table, "%s\t%d", k, r.faults[k])
		if took, checked := r.slowest[k]; checked {
			fmt.Fprintf(table, "\tall other keys moved within %.1f s", took.Seconds())
		}
		fmt.Fprintln(table)
	}
	fmt.Fprintln(table, "\nAfter each round:")
	for _, g := range r.gauges {
		fmt.Fprint(table, g.name)
		for _, value := range g.values {
			fmt.Fprintf(table, "\t%.4g", float64(int(value*10))/10)
		}
		fmt.Fprintln(table)
	}
	_ = table.Flush() // A strings.Builder cannot fail.
	fmt.Fprintln(&text)
	for _, o := range r.outages {
		fmt.Fprintln(&text, o)
	}
	fmt.Fprintf(&text, "\nA round's backlog cleared within %.1f s.\n", r.slowestDrain.Seconds())
	fmt.Fprintf(&text, "Lagging promotions took %d messages that had left the broker.\n", r.forfeited)
	if err := r.Err(); err != nil {
		fmt.Fprintf(&text, "FAILED: %v\n", err)
	}
	fmt.Fprintf(&text, "phantom=%d early=%d uncancelled=%d repeated=%d stalled=%d stale=%d requeued=%d set-aside=%d\n%s",
		r.phantom, r.early, r.uncancelled, r.repeated, r.stalled, r.stale, r.requeued, r.setAside, r.lastLine())
	return text.String()
}

func (r *Report) lastLine() string {
	faults := 0
	for _, n := range r.faults {
		faults += n
	}
	return fmt.Sprintf("faults=%d messages=%d lost=%d duplicated=%d reordered=%d", faults, r.messages, r.lost, r.duplicated, r.reordered)
}
