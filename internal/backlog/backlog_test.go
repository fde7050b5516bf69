package backlog_test

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/backlog"
)

// table simulates writers that draw ids, and later commit or roll back.
type table struct {
	random    *rand.Rand
	last      int64
	open      map[string][]int64
	committed []int64 // In order of commit.
	idsRead   int
}

func (tb *table) step() {
	writer := strconv.Itoa(tb.random.IntN(5))
	// A writer's name is unique to its transaction.
	for name, ids := range tb.open {
		if name[:1] != writer {
			continue
		}
		switch tb.random.IntN(4) {
		case 0:
			tb.committed = append(tb.committed, ids...)
			delete(tb.open, name)
		case 1:
			delete(tb.open, name)
		default:
			tb.last++
			tb.open[name] = append(ids, tb.last)
		}
		return
	}
	tb.last++
	tb.open[writer+"/"+strconv.FormatInt(tb.last, 10)] = []int64{tb.last}
}

// scan lets writers act between its snapshot and its look at the locks.
func (tb *table) scan(c *backlog.Cursor, disturb bool) (found []int64, snapshot int, again bool) {
	due := c.Due()
	for _, id := range tb.committed {
		if id > c.High || slices.ContainsFunc(due, func(s backlog.Span) bool { return s.From <= id && id <= s.To }) {
			found = append(found, id)
		}
	}
	tb.idsRead += len(due)
	snapshot = len(tb.committed)
	for disturb && tb.random.IntN(2) == 0 {
		tb.step()
	}
	var writers []string
	if c.Open() {
		writers = []string{}
		for name := range tb.open {
			writers = append(writers, name)
		}
		slices.Sort(writers)
	}
	slices.Sort(found)
	return found, snapshot, c.Advance(found, writers)
}

func TestCursorSeesEveryCommittedRowOnce(t *testing.T) {
	t.Parallel()
	for seed := range uint64(200) {
		tb := &table{random: rand.New(rand.NewPCG(seed, 0)), open: map[string][]int64{}}
		var cursor backlog.Cursor
		var seen []int64
		for range 60 {
			for range tb.random.IntN(6) {
				tb.step()
			}
			for again := true; again; {
				found, snapshot, more := tb.scan(&cursor, true)
				if seen, again = append(seen, found...), more; !again {
					require.ElementsMatch(t, tb.committed[:snapshot], seen, "seed %d", seed)
				}
			}
		}
		clear(tb.open)
		for range 3 {
			tb.scan(&cursor, false)
		}
		require.False(t, cursor.Open(), "seed %d: gaps outlive their writers", seed)
	}
}

func TestGapOfALongWriterIsNotReadWhileItIsOpen(t *testing.T) {
	t.Parallel()
	tb := &table{open: map[string][]int64{"long": {1}}, committed: []int64{2}}
	var cursor backlog.Cursor
	for range 100 {
		tb.scan(&cursor, false)
	}
	assert.True(t, cursor.Open())
	assert.LessOrEqual(t, tb.idsRead, 2)
}

func idsOf(rows []backlog.Row) (ids []int64) {
	for _, r := range rows {
		ids = append(ids, r.ID)
	}
	return ids
}

func indexOf(depth int, rows ...backlog.Row) *backlog.Index {
	x := backlog.New()
	x.Depth, x.High = depth, 100
	for _, r := range rows {
		x.Add(r, 1)
	}
	return x
}

func TestPickIsOldestFirstOrDeepIntoFewKeys(t *testing.T) {
	t.Parallel()
	rows := []backlog.Row{{ID: 1, Key: -1}, {ID: 2, Key: -2}, {ID: 3, Key: -1}, {ID: 4, Key: 4}, {ID: 5, Key: -1}}
	assert.Equal(t, []int64{1, 2, 3, 4}, idsOf(indexOf(2, rows...).Pick(10, 1, false)))
	assert.Equal(t, []int64{1, 3, 5}, idsOf(indexOf(3, rows...).Pick(3, 1, true)))
}

func TestHeldRowBlocksItsKeyUntilItIsSeenGone(t *testing.T) {
	t.Parallel()
	x := indexOf(5, backlog.Row{ID: 1, Key: -1, Due: 1e9, Holds: true}, backlog.Row{ID: 2, Key: -1})
	assert.False(t, x.Ready())
	now := x.NextCheck()
	x.Checked(x.Checks(now, 10), map[int64]backlog.Row{2: {ID: 2, Key: -1}}, now)
	assert.Equal(t, []int64{2}, idsOf(x.Pick(10, 1, false)))
}

func TestDelayedRowHoldsNothingAndTakesItsPlaceWhenDue(t *testing.T) {
	t.Parallel()
	x := indexOf(1, backlog.Row{ID: 1, Key: -1, Due: 500}, backlog.Row{ID: 2, Key: -1}, backlog.Row{ID: 3, Key: -1})
	first := x.Pick(10, 1, false)
	require.Equal(t, []int64{2}, idsOf(first))
	x.Ripen(500)
	assert.False(t, x.Ready(), "its key is busy")
	x.Finished(-1, 500)
	x.Released(first[0], true, 500)
	assert.Equal(t, []int64{1}, idsOf(x.Pick(10, 1, false)))
}

// A row under someone's lock looks free, but no claim gets it.
func TestLockedRowIsTriedLessAndLessOften(t *testing.T) {
	t.Parallel()
	found := map[int64]backlog.Row{1: {ID: 1, Key: -1}, 2: {ID: 2, Key: -1}}
	x := indexOf(2, found[1], found[2])
	tries := 0
	for now := int64(1); now < 10e6; tries++ {
		picked := x.Pick(10, 1, false)
		require.Equal(t, int64(1), picked[0].ID)
		x.Missed(picked[0], false, now)
		for _, follower := range picked[1:] {
			x.Finished(-1, now)
			x.Released(follower, false, now)
		}
		now = x.NextCheck()
		x.Checked(x.Checks(now, 10), found, now)
	}
	assert.Less(t, tries, 30)
}

func TestRetryGoesAloneUntilItSucceeds(t *testing.T) {
	t.Parallel()
	head, second, third := backlog.Row{ID: 1, Key: -1}, backlog.Row{ID: 2, Key: -1}, backlog.Row{ID: 3, Key: -1}
	x := indexOf(5, backlog.Row{ID: 1, Key: -1, Due: 10, Holds: true}, second, third)
	now := x.NextCheck()
	x.Checked(x.Checks(now, 10), map[int64]backlog.Row{1: head, 2: second, 3: third}, now)
	require.Equal(t, []int64{1}, idsOf(x.Pick(10, 1, false)))
	x.Finished(-1, now)
	x.Released(head, true, now)
	assert.Equal(t, []int64{2, 3}, idsOf(x.Pick(10, 1, false)))
}
