package backlog_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/backlog"
	"github.com/pgmill/pgmill/internal/keyed"
)

// world is a table and its readers. Each reader drives an index and a queue as a
// feed does, and sees the result of a statement some time after it ran.
type world struct {
	t      *testing.T
	random *rand.Rand
	now    int64
	last   int64
	rows   map[int64]*stored
	calm   bool // Nothing fails any more.
}

type stored struct {
	key, due     int64
	leased, done bool
	running      bool
}

type job struct {
	backlog.Row
	done bool
}

type reader struct {
	*world
	index             *backlog.Index
	queue             keyed.Queue[int64, *job]
	inHand            map[int64]bool
	running, finished []*job
	fetched, settled  func() // Take in the result of a statement.
}

func (w *world) see(id int64) backlog.Row {
	s := w.rows[id]
	row := backlog.Row{ID: id, Key: s.key, Holds: true}
	if s.leased {
		row.Due = w.now + 30e6
	} else if s.due > w.now {
		row.Due = s.due
	}
	return row
}

func (r *reader) fetch() {
	switch apply := r.fetched; {
	case apply != nil:
		r.fetched = nil
		apply()
	case !r.calm && r.random.IntN(20) == 0:
		r.index.Reset()
		r.index.Depth = 1 + r.random.IntN(5)
	case r.index.NextCheck() != 0 && r.index.NextCheck() <= r.now:
		r.check()
	case r.index.Ready():
		r.claim()
	default:
		r.scan()
	}
}

func (r *reader) scan() {
	var rows []backlog.Row
	for _, id := range slices.Sorted(maps.Keys(r.rows)) {
		if id > r.index.High && len(rows) < 6 {
			rows = append(rows, r.see(id))
		}
	}
	r.fetched = func() {
		for _, row := range rows {
			if r.index.High = row.ID; !r.inHand[row.ID] {
				r.index.Add(row, r.now)
			}
		}
	}
}

func (r *reader) check() {
	asked, found := r.index.Checks(r.now, 4), map[int64]backlog.Row{}
	for _, row := range asked {
		if r.rows[row.ID] != nil {
			found[row.ID] = r.see(row.ID)
		}
	}
	r.fetched = func() { r.index.Checked(asked, found, r.now) }
}

func (r *reader) claim() {
	picked := r.index.Pick(1+r.random.IntN(6), 1, r.random.IntN(2) == 0)
	claimed, exists := map[int64]bool{}, map[int64]bool{}
	for _, row := range picked {
		exists[row.ID] = r.rows[row.ID] != nil
		if exists[row.ID] && r.see(row.ID).Due == 0 && !r.unlucky() {
			claimed[row.ID], r.rows[row.ID].leased = true, true
		}
	}
	r.fetched = func() {
		for _, row := range picked {
			if !claimed[row.ID] {
				r.index.Missed(row, !exists[row.ID], r.now)
			} else if r.inHand[row.ID] = true; r.index.Broken(row.Key) {
				r.finish(&job{Row: row})
			} else {
				r.queue.Push(row.Key, row.ID, &job{Row: row})
			}
		}
	}
}

func (w *world) unlucky() bool { return !w.calm && w.random.IntN(6) == 0 }

func (r *reader) start() {
	for _, j := range r.queue.Take(nil, 1) {
		for id, other := range r.rows {
			if other.key == j.Key && (other.running || id < j.ID && !other.done) {
				r.t.Fatalf("row %d started before row %d of its key was done", j.ID, id)
			}
		}
		r.rows[j.ID].running = true
		r.running = append(r.running, j)
	}
}

func (r *reader) end() {
	if len(r.running) == 0 {
		return
	}
	i := r.random.IntN(len(r.running))
	j := r.running[i]
	r.running = slices.Delete(r.running, i, i+1)
	j.done = !r.unlucky()
	r.rows[j.ID].running, r.rows[j.ID].done = false, j.done
	if r.finish(j); !j.done {
		for _, waiting := range r.queue.Drop(j.Key) {
			r.finish(waiting)
		}
	}
	r.queue.Done(j.Key)
}

func (r *reader) finish(j *job) {
	if !j.done {
		r.index.Break(j.Key)
	}
	r.index.Finished(j.Key, r.now)
	r.finished = append(r.finished, j)
}

func (r *reader) settle() {
	if apply := r.settled; apply != nil {
		r.settled = nil
		apply()
		return
	}
	jobs := r.finished
	r.finished = nil
	for _, j := range jobs {
		if row := r.rows[j.ID]; j.done {
			delete(r.rows, j.ID)
		} else {
			row.leased, row.due = false, r.now+r.random.Int64N(2)*20e3
		}
	}
	r.settled = func() {
		for _, j := range jobs {
			delete(r.inHand, j.ID)
			r.index.Released(j.Row, j.done, r.now)
		}
	}
}

func TestCompetingReadersKeepOrderFinishEveryRowAndForgetIt(t *testing.T) {
	t.Parallel()
	for seed := range uint64(120) {
		w := &world{t: t, random: rand.New(rand.NewPCG(seed, 1)), now: 1, rows: map[int64]*stored{}}
		var readers []*reader
		var moves []func()
		for range 1 + seed%3 {
			r := &reader{world: w, index: backlog.New(), inHand: map[int64]bool{}}
			readers, moves = append(readers, r), append(moves, r.fetch, r.fetch, r.start, r.end, r.settle)
		}
		remembers := func(r *reader) bool { return !r.index.Empty() }
		for step := 0; !w.calm || len(w.rows) > 0 || slices.ContainsFunc(readers, remembers); step++ {
			if step > 100_000 {
				require.FailNow(t, "stalled", "seed %d, %d rows left", seed, len(w.rows))
			}
			if w.calm = step > 1500; !w.calm && w.random.IntN(15) == 0 {
				w.last++
				w.rows[w.last] = &stored{key: -1 - w.random.Int64N(3)}
			}
			w.now += w.random.Int64N(2000)
			moves[w.random.IntN(len(moves))]()
		}
	}
}
