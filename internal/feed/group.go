package feed

import (
	"cmp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Before Postgres 17, each id in a list costs a descent of the index. So this
// many consecutive ids get a statement of their own, as a range.
const minRange = 64

const (
	inList  = `= any($1::bigint[])`
	inRange = `between ($1::bigint[])[1] and ($1::bigint[])[cardinality($1::bigint[])]`
)

// queueByID queues a statement whose $1 lists ids, in rising order.
func queueByID(b *pgx.Batch, query string, ids []int64, more ...any) *pgx.QueuedQuery {
	if n := len(ids); n >= minRange && ids[n-1]-ids[0] == int64(n-1) {
		query = strings.ReplaceAll(query, inList, inRange)
	}
	return b.Queue(query, append([]any{ids}, more...)...)
}

// atRanges cuts distinct items, in rising order of id, at both ends of each range.
func atRanges[S ~[]E, E any](items S, id func(E) int64) (parts []S) {
	rest := 0
	for from, to := 0, 1; from < len(items); from, to = to, to+1 {
		for to < len(items) && id(items[to]) == id(items[to-1])+1 {
			to++
		}
		if to-from >= minRange {
			parts, rest = append(parts, items[rest:from], items[from:to]), to
		}
	}
	return slices.DeleteFunc(append(parts, items[rest:]), func(part S) bool { return len(part) == 0 })
}

// Group is jobs that one fenced statement can address, in rising order of id.
type Group[T any] []*Job[T]

// Groups splits jobs by fence. Nearly always they share one, and a statement on
// them needs no join, whose plan could go wrong.
func Groups[T any](jobs []*Job[T]) (groups []Group[T]) {
	var alike []Group[T]
	for _, j := range jobs {
		i := slices.IndexFunc(alike, func(g Group[T]) bool { return g[0].Claims == j.Claims && g[0].server == j.server })
		if i < 0 {
			i, alike = len(alike), append(alike, nil)
		}
		alike[i] = append(alike[i], j)
	}
	for _, g := range alike {
		slices.SortFunc(g, byID)
		groups = append(groups, atRanges(g, func(j *Job[T]) int64 { return j.ID })...)
	}
	return groups
}

func byID[T any](a, b *Job[T]) int { return cmp.Compare(a.ID, b.ID) }

// Queue queues a statement that takes the arguments of Table.Fence, followed by more.
func (g Group[T]) Queue(b *pgx.Batch, query string, more ...any) *pgx.QueuedQuery {
	times := append(make([]int64, 0, 1+len(g)), g[0].server)
	for _, j := range g {
		times = append(times, j.created)
	}
	return queueByID(b, query, IDs(g), append([]any{g[0].Claims, times}, more...)...)
}

// IDs returns the ids of jobs.
func IDs[T any](jobs []*Job[T]) []int64 {
	ids := make([]int64, len(jobs))
	for i, j := range jobs {
		ids[i] = j.ID
	}
	return ids
}
