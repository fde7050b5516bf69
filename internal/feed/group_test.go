package feed

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

// scattered returns jobs in no order: runs of about minRange ids, parted by
// small holes or by a change of fence.
func scattered(random *rand.Rand) (jobs []*Job[struct{}]) {
	id := random.Int64N(1 << 40)
	for range random.IntN(8) {
		length := []int{1, 2, minRange - 1, minRange, minRange + 1, 3 * minRange}[random.IntN(6)]
		claims, server := random.Int32N(2), random.Int64N(8)/7
		for range length {
			id++
			jobs = append(jobs, &Job[struct{}]{ID: id, Claims: claims, server: server, created: -id})
		}
		id += random.Int64N(3)
	}
	random.Shuffle(len(jobs), func(a, b int) { jobs[a], jobs[b] = jobs[b], jobs[a] })
	return jobs
}

// addressed returns the ids that a queued statement matches.
func addressed(q *pgx.QueuedQuery) (ids []int64, asRange bool) {
	list, _ := q.Arguments[0].([]int64)
	if !strings.Contains(q.SQL, inRange) {
		return list, false
	}
	for id := list[0]; id <= list[len(list)-1]; id++ {
		ids = append(ids, id)
	}
	return ids, true
}

func TestStatementsAddressEachJobOnceUnderItsFenceAndNoOtherRow(t *testing.T) {
	t.Parallel()
	random, ranges := rand.New(rand.NewPCG(1, 2)), 0
	fence := Table{Name: "t", ID: "id", Claims: "claims"}.Fence()
	for range 1000 {
		jobs := scattered(random)
		var want, got [][4]any
		for _, j := range slices.SortedFunc(slices.Values(jobs), byID) {
			want = append(want, [4]any{j.ID, j.Claims, j.server, j.created})
		}
		for _, g := range Groups(jobs) {
			q := g.Queue(&pgx.Batch{}, fence)
			ids, asRange := addressed(q)
			if asRange {
				ranges++
			}
			times, _ := q.Arguments[2].([]int64)
			for i, id := range ids {
				got = append(got, [4]any{id, q.Arguments[1], times[0], times[1+i]})
			}
		}
		slices.SortFunc(got, func(a, b [4]any) int { return int(a[0].(int64) - b[0].(int64)) })
		require.Equal(t, want, got)
	}
	require.Positive(t, ranges)
}

func TestAListWithAHoleIsNeverARange(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(3, 4))
	for range 1000 {
		if want := slices.Sorted(slices.Values(IDs(scattered(random)))); len(want) > 0 {
			got, _ := addressed(queueByID(&pgx.Batch{}, "id "+inList, want))
			require.Equal(t, want, got)
		}
	}
}
