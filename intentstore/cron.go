package intentstore

import (
	"cmp"
	"strings"
	"time"

	// A container may have no time zone files. The system's are used if it has.
	_ "time/tzdata"

	cron "github.com/netresearch/go-cron"

	"github.com/pgmill/pgmill/internal/failure"
)

const (
	// Days of the month and of the week combine as they do in Vixie cron.
	cronSyntax = cron.SecondOptional | cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow |
		cron.Descriptor | cron.Extended | cron.DowOrDom | cron.StepWildcard
	// A schedule may wait for a 29 February that falls on a given weekday.
	cronSearchYears = 40
	everyHour       = 1<<24 - 1
	minInterval     = 10 * time.Millisecond
)

// A calendar knows when a schedule's occurrences are. It has an interval or an expression.
type calendar struct {
	interval   time.Duration
	expression *cron.SpecSchedule
	zone       *time.Location
}

func parseCalendar(spec, zone string) (c calendar, err error) {
	spec = strings.TrimSpace(spec)
	if strings.HasPrefix(spec, "CRON_TZ=") || strings.HasPrefix(spec, "TZ=") {
		prefix, rest, _ := strings.Cut(spec, " ")
		_, named, _ := strings.Cut(prefix, "=")
		if named == "" || zone != "" && zone != named {
			return c, failure.Config("Zone", "give one time zone, in Zone or before the expression")
		}
		spec, zone = strings.TrimSpace(rest), named
	}
	// Replicas would not agree on what is local.
	if c.zone, err = time.LoadLocation(cmp.Or(zone, "UTC")); err != nil || zone == "Local" {
		return c, failure.Config("Zone", "%.64q is not the name of a time zone, such as Europe/Paris", zone)
	}
	if text, isInterval := strings.CutPrefix(spec, "@every "); isInterval {
		if c.interval, err = time.ParseDuration(strings.TrimSpace(text)); err != nil || c.interval < minInterval {
			return c, failure.Config("Spec", "%.64q is not a duration of at least %v, such as 90s or 12h", text, minInterval)
		}
		return c, nil
	}
	parsed, err := cron.MustNewParser(cronSyntax).WithMaxSearchYears(cronSearchYears).Parse(spec)
	if err != nil {
		return c, failure.Config("Spec", "%.64q is not a cron expression: %v", spec, err)
	}
	if c.expression, _ = parsed.(*cron.SpecSchedule); c.expression != nil {
		c.expression.Location = c.zone
	}
	if c.expression == nil || c.next(time.Now()).IsZero() {
		return c, failure.Config("Spec", "%.64q names no time to come", spec)
	}
	return c, nil
}

// next returns the first occurrence after t.
//
// The library runs a time that the clocks skip an hour later, and one that they
// repeat twice. Twice is right only for a schedule that runs in every hour.
func (c calendar) next(t time.Time) time.Time {
	if c.expression == nil {
		return t.Add(c.interval)
	}
	t = c.expression.Next(t.In(c.zone))
	for c.expression.Hour&everyHour != everyHour && !t.IsZero() && isRepeated(t) {
		t = c.expression.Next(t)
	}
	return t
}

// isRepeated reports whether the clocks have gone back and show t for the second time.
func isRepeated(t time.Time) bool {
	change, _ := t.ZoneBounds()
	_, before := change.Add(-time.Second).Zone()
	_, after := t.Zone()
	return !change.IsZero() && t.Sub(change) < time.Duration(before-after)*time.Second
}

// latest returns the last occurrence from due up to now, which stands for all
// that were missed.
func (c calendar) latest(due, now time.Time) time.Time {
	if c.expression == nil {
		return due.Add(now.Sub(due).Truncate(c.interval))
	}
	// Looking back in growing steps avoids a walk through a long downtime.
	for back := time.Second; back > 0 && back < now.Sub(due); back *= 2 {
		if t := c.next(now.Add(-back)); !t.After(now) {
			due = t
			break
		}
	}
	for t := c.next(due); !t.IsZero() && !t.After(now); t = c.next(t) {
		due = t
	}
	return due
}
