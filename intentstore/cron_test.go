package intentstore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func mustTime(t *testing.T, text string) time.Time {
	t.Helper()
	parsed, err := time.Parse("2006-01-02 15:04 -0700", text)
	require.NoError(t, err)
	return parsed
}

func TestOccurrencesFollowTheClocksOfTheirZone(t *testing.T) {
	t.Parallel()
	const newYork = "America/New_York"
	for name, c := range map[string]struct {
		spec, zone string
		times      []string
	}{
		"a skipped time runs once":   {"30 2 * * *", newYork, []string{"2027-03-13 02:30 -0500", "2027-03-14 03:30 -0400", "2027-03-15 02:30 -0400"}},
		"a repeated time runs once":  {"30 1 * * *", newYork, []string{"2027-11-06 01:30 -0400", "2027-11-07 01:30 -0400", "2027-11-08 01:30 -0500"}},
		"so does each of an hour's":  {"*/30 1,2 * * *", newYork, []string{"2027-11-07 01:00 -0400", "2027-11-07 01:30 -0400", "2027-11-07 02:00 -0500"}},
		"hourly misses no hour":      {"30 * * * *", newYork, []string{"2027-11-07 01:30 -0400", "2027-11-07 01:30 -0500", "2027-11-07 02:30 -0500"}},
		"hourly doubles no hour":     {"30 * * * *", newYork, []string{"2027-03-14 01:30 -0500", "2027-03-14 03:30 -0400", "2027-03-14 04:30 -0400"}},
		"a change of half an hour":   {"45 1 * * *", "Australia/Lord_Howe", []string{"2027-04-03 01:45 +1100", "2027-04-04 01:45 +1100", "2027-04-05 01:45 +1030"}},
		"a skipped midnight":         {"@daily", "America/Santiago", []string{"2027-09-04 00:00 -0400", "2027-09-05 01:00 -0300", "2027-09-06 00:00 -0300"}},
		"the zone in the expression": {"CRON_TZ=Asia/Kolkata 0 3 * * *", "", []string{"2027-01-01 03:00 +0530", "2027-01-02 03:00 +0530"}},
		"either kind of day, in UTC": {"0 0 13 * 5", "", []string{"2027-01-08 00:00 +0000", "2027-01-13 00:00 +0000", "2027-01-15 00:00 +0000"}},
		"a leap day":                 {"0 0 29 2 *", "", []string{"2096-02-29 00:00 +0000", "2104-02-29 00:00 +0000"}},
		"an interval":                {"@every 90m", newYork, []string{"2027-11-07 01:00 -0400", "2027-11-07 01:30 -0500"}},
	} {
		calendar, err := parseCalendar(c.spec, c.zone)
		require.NoError(t, err, name)
		first := mustTime(t, c.times[0])
		for i, text := range c.times[1:] {
			before, want := mustTime(t, c.times[i]), mustTime(t, text)
			assert.Equal(t, want.UTC(), calendar.next(before).UTC(), name)
			assert.Equal(t, before.UTC(), calendar.latest(first, want.Add(-time.Second)).UTC(), name)
			assert.Equal(t, want.UTC(), calendar.latest(first, want).UTC(), name)
		}
	}
}
