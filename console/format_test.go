package console

import (
	"bytes"
	"encoding/json"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/admin"
)

func shown(body string) string {
	var all strings.Builder
	for _, t := range newPayload([]byte(body)).Tokens {
		all.WriteString(t.Text)
	}
	return all.String()
}

func TestJSONKeepsEveryDigitAndKey(t *testing.T) {
	t.Parallel()
	for _, body := range []string{
		`{"n":9007199254740993,"n":1.10,"a":[1e400,-0,123456789012345678901234567890,{ },[]],"s\":":"\\\"{,}\u00e9","z":null}`, `"alone"`, ` 7`, `[[[]]]`,
	} {
		var want bytes.Buffer
		require.NoError(t, json.Indent(&want, []byte(body), "", "  "))
		assert.Equal(t, want.String(), shown(body))
	}
}

func TestAnyPayloadIsShownWithinBounds(t *testing.T) {
	t.Parallel()
	assert.Equal(t, `"a\u202eb"`, shown("\"a\u202eb\""))
	assert.Equal(t, "a\n    \\u0000", shown("a\r\n\t\x00"))
	assert.Contains(t, shown("\xff\x00A"), "ff 00 41")
	for _, body := range []string{
		strings.Repeat("[", 9000) + strings.Repeat("]", 9000), `"` + strings.Repeat(`\"é`, 300_000) + `"`, strings.Repeat("\xff", 1<<20),
	} {
		assert.Less(t, len(shown(body)), 1<<20)
		assert.Equal(t, len(body) > shownText, newPayload([]byte(body)).Cut)
	}
}

func TestFilterSurvivesItsAddress(t *testing.T) {
	t.Parallel()
	at := time.Date(2026, 9, 13, 12, 0, 0, 1000, time.UTC)
	want := admin.Filter{States: []admin.State{admin.Dead, admin.Kept}, Refs: []string{"a/1", "b\n"}, Since: at, Before: at.Add(time.Hour), OlderThan: time.Minute}
	for _, field := range textFields(&want) {
		*field.value = field.param + " &=#%+\r\n\xff."
	}
	address, err := url.Parse(listLink(want))
	require.NoError(t, err)
	got, err := (&request{Console: &Console{}, query: address.Query()}).filter()
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestChartsFollowTheBacklogAndStayBounded(t *testing.T) {
	t.Parallel()
	var h history
	at := time.Now()
	look := func(after time.Duration, ready int64) []sample {
		at = at.Add(after)
		return h.add(admin.Overview{At: at, Places: []admin.Place{{Counts: map[admin.State]int64{admin.Ready: ready}}}})
	}
	look(0, 0)
	look(3*time.Second, 10)
	assert.Equal(t, "0.0,29.0 25.0,7.0 100.0,18.0", tiles(look(9*time.Second, 5), false)[0].Chart)
	for range 2000 {
		look(time.Second, 1)
	}
	assert.InDelta(t, int(chartSpan/sampleGap), len(look(0, 1)), 2)
	assert.Len(t, look(time.Hour, 1), 1, "no line is drawn across the time when nobody looked")
}

func TestOverviewNamesRetriesAndLongWaits(t *testing.T) {
	t.Parallel()
	p := admin.Place{Store: admin.Queue, Name: "orders", Counts: map[admin.State]int64{admin.Ready: 1}, OldestReady: time.Minute}
	assert.Empty(t, slowness(p))
	p.OldestReady = 3 * time.Hour
	assert.Equal(t, `queue "orders" is 3 h behind`, slowness(p)[0].Text)
	p.Counts[admin.Retrying], p.Estimated = 1234567, true
	assert.Equal(t, `queue "orders" is retrying ≈ 1,234,567 messages`, slowness(p)[0].Text)
}
