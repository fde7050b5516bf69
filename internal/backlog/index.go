// Package backlog is what a reader remembers of a table of messages: which rows
// exist, under which keys, and which of them it may claim next.
//
// Working that out in SQL means reading past every delayed, blocked and dead row
// on each claim. The index reads each row's id and key once instead, and then
// claims by id. It holds no locks and does no I/O. Times are the database's, in
// microseconds since the epoch.
package backlog

import (
	"cmp"
	"slices"

	"github.com/pgmill/pgmill/internal/minheap"
)

// maxChain bounds the rows remembered for one key.
const maxChain = 1 << 15

// Row is what a scan tells about a row.
type Row struct {
	ID int64
	// Key is negative for a hashed key. A row without one has its id as its key.
	Key int64
	// Due is when the row can be claimed, or zero if it can be now.
	Due int64
	// Holds says that a row which is not due holds back its key: it is leased
	// or waits for a retry, and is not merely delayed.
	Holds bool
	Size  int32
}

type entry struct {
	id   int64
	size int32
	held bool // By someone else, or for a retry, when last seen.
}

// chain is one key.
type chain struct {
	key  int64
	rows []entry // Not in this reader's hands, by id.
	held int     // How many of rows are held.

	active int  // Picked and not yet finished.
	out    int  // Picked and not yet released.
	broken bool // A picked row failed, so none may follow until all are released.
	wary   bool // A held row has come free. It may fail again, so it goes alone.

	cut   int64 // If not zero, rows from this id on were not remembered.
	rank  int64 // The chain's place in Index.ready, or zero.
	check int64 // Its place in Index.checks, or zero.
	pause int64 // The last wait before a check.
}

// Index holds the known rows. Each picked row is later Finished, then Released.
type Index struct {
	// Depth is how many rows of one key may be active at once.
	Depth int
	// High is the highest id up to which every row has been added.
	High int64
	// Distant says that there are rows too far delayed to be added.
	Distant bool

	chains  map[int64]*chain
	ready   minheap.Heap[*chain] // By first id. Entries at another rank than the chain's are void.
	checks  minheap.Heap[*chain] // By time, likewise.
	delayed minheap.Heap[Row]    // By due time.
	stale   bool
}

// New returns an empty index.
func New() *Index { return &Index{Depth: 1, chains: map[int64]*chain{}} }

// Empty reports whether the index knows of no row.
func (x *Index) Empty() bool { return len(x.chains) == 0 && x.delayed.Len() == 0 && !x.Distant }

// Stale reports whether the table has rows that only a Reset and a new scan will
// find, as when a key has run out of remembered ones.
func (x *Index) Stale() bool { return x.stale }

// Reset forgets every row that is not in the reader's hands.
func (x *Index) Reset() {
	fresh := New()
	fresh.Depth = x.Depth
	for key, c := range x.chains {
		if c.out > 0 {
			fresh.chains[key] = &chain{key: key, active: c.active, out: c.out, broken: c.broken}
		}
	}
	*x = *fresh
}

// Add remembers a row.
func (x *Index) Add(r Row, now int64) {
	if r.Due != 0 && !r.Holds {
		x.delayed.Push(r.Due, r)
		return
	}
	c := x.chains[r.Key]
	if c == nil {
		c = &chain{key: r.Key}
		x.chains[r.Key] = c
	}
	c.insert(entry{id: r.ID, size: r.Size, held: r.Due != 0})
	x.update(c, now)
}

func (c *chain) insert(e entry) {
	if c.cut != 0 && e.id >= c.cut {
		return
	}
	i := len(c.rows)
	if i > 0 && e.id <= c.rows[i-1].id {
		var known bool
		if i, known = slices.BinarySearchFunc(c.rows, e.id, byID); known {
			return
		}
	} else if i >= maxChain {
		c.cut = e.id
		return
	}
	c.rows = slices.Insert(c.rows, i, e)
	if e.held {
		c.held++
	}
}

func byID(e entry, id int64) int { return cmp.Compare(e.id, id) }

// Ripen adds the delayed rows that are due by now.
func (x *Index) Ripen(now int64) {
	for x.delayed.Len() > 0 {
		if due, _ := x.delayed.Peek(); due > now {
			return
		}
		_, r := x.delayed.Pop()
		r.Due = 0
		x.Add(r, now)
	}
}

// NextDue returns when the first delayed row is due, or zero.
func (x *Index) NextDue() (due int64) {
	if x.delayed.Len() > 0 {
		due, _ = x.delayed.Peek()
	}
	return due
}

func (x *Index) depth(c *chain) int {
	if c.wary {
		return 1
	}
	return x.Depth
}

// update files a chain where its state says it belongs.
func (x *Index) update(c *chain, now int64) {
	if c.held == 0 {
		c.check = 0
	} else if c.check == 0 {
		x.schedule(c, now, 0)
	}
	switch {
	case len(c.rows) == 0:
		c.rank = 0
		if c.cut != 0 {
			x.stale = true
		} else if c.out == 0 {
			delete(x.chains, c.key)
		}
	case c.held > 0 || c.broken || c.active > x.depth(c)/2:
		c.rank = 0
	case c.rank != c.rows[0].id:
		c.rank = c.rows[0].id
		x.ready.Push(c.rank, c)
	}
}

// Deepen lets a key with picked rows make use of a Depth that has grown.
func (x *Index) Deepen(key, now int64) { x.update(x.chains[key], now) }

// Ready reports whether Pick has something to give.
func (x *Index) Ready() bool {
	for x.ready.Len() > 0 {
		if rank, c := x.ready.Peek(); rank == c.rank {
			return true
		}
		x.ready.Pop()
	}
	return false
}

// Pick takes rows to claim, each key's in order, until it has limit of them or
// their size passes bytes. It takes the oldest first. With runs it goes deep
// into few keys instead, which leaves the other keys to other readers.
func (x *Index) Pick(limit, bytes int, runs bool) (picked []Row) {
	var touched []*chain
	for len(picked) < limit && bytes > 0 && x.Ready() {
		_, c := x.ready.Pop()
		for more := true; more; more = runs && c.rank != 0 && len(picked) < limit && bytes > 0 {
			e := c.rows[0]
			picked = append(picked, Row{ID: e.id, Key: c.key, Size: e.size})
			bytes -= int(e.size)
			c.rows = c.rows[1:]
			c.active++
			c.out++
			if c.rank = 0; len(c.rows) > 0 && c.active < x.depth(c) {
				c.rank = c.rows[0].id
			}
		}
		if c.rank != 0 {
			x.ready.Push(c.rank, c)
		}
		touched = append(touched, c)
	}
	for _, c := range touched {
		x.update(c, 0)
	}
	return picked
}

// Broken reports whether picked rows of a key must be handed back, not started.
func (x *Index) Broken(key int64) bool { return x.chains[key].broken }

// Break lets no more rows of a key start until all its picked rows are released.
func (x *Index) Break(key int64) {
	c := x.chains[key]
	c.broken, c.rank = true, 0
}

// Finished records that work on a picked row has ended.
func (x *Index) Finished(key, now int64) {
	c := x.chains[key]
	c.active--
	x.update(c, now)
}

// Released records that a picked row is no longer the reader's. Unless it is
// known to be gone, it holds back its key until a check says otherwise.
func (x *Index) Released(r Row, gone bool, now int64) {
	c := x.chains[r.Key]
	c.pause, c.wary = 0, c.wary && !gone
	x.release(r, gone, now)
}

// Missed records that a picked row could not be claimed, in place of Finished
// and Released. Unless it is gone, the later picked rows of its key must wait.
func (x *Index) Missed(r Row, gone bool, now int64) {
	c := x.chains[r.Key]
	if c.active--; !gone {
		x.Break(r.Key)
	}
	x.release(r, gone, now)
}

func (x *Index) release(r Row, gone bool, now int64) {
	c := x.chains[r.Key]
	if c.out--; c.out == 0 {
		c.broken = false
	}
	if !gone && r.ID <= x.High { // A scan will find it otherwise.
		c.insert(entry{id: r.ID, size: r.Size, held: true})
	}
	x.update(c, now)
}
