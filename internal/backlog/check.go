package backlog

// Nothing announces that a held row was settled or handed back, so it is looked
// at again: soon at first, then less often, and always when its time is up.
const (
	firstPause = 2e3
	maxPause   = 1e6
	// checkAhead is how many rows after the last held one a check also covers,
	// since whoever held it has probably gone on to them.
	checkAhead = 64
)

func (x *Index) schedule(c *chain, now, due int64) {
	c.pause = min(max(2*c.pause, firstPause), maxPause)
	if c.check = now + c.pause; due != 0 {
		c.check = min(c.check, max(due, now+1))
	}
	x.checks.Push(c.check, c)
}

// LongHeld reports whether a key with picked rows has been found held many times in a row.
func (x *Index) LongHeld(key int64) bool { return x.chains[key].pause >= maxPause }

// NextCheck returns when Checks will have something to give, or zero.
func (x *Index) NextCheck() int64 {
	for x.checks.Len() > 0 {
		if at, c := x.checks.Peek(); at == c.check {
			return at
		}
		x.checks.Pop()
	}
	return 0
}

// Checks takes about limit rows that are due for a look, grouped by key. The
// caller passes them to Checked, or else calls Reset.
func (x *Index) Checks(now int64, limit int) (rows []Row) {
	for at := x.NextCheck(); at != 0 && at <= now && len(rows) < limit; at = x.NextCheck() {
		_, c := x.checks.Pop()
		c.check = -1
		held, ahead := c.held, checkAhead
		for _, e := range c.rows {
			if e.held {
				held--
			} else if held == 0 {
				if ahead--; ahead < 0 {
					break
				}
			}
			rows = append(rows, Row{ID: e.id, Key: c.key})
		}
	}
	return rows
}

// Oldest takes about limit of the rows that Pick would give next, for a look like
// those from Checks. When another reader has been ahead, that finds out in one
// go what claim after claim would.
func (x *Index) Oldest(limit int) (rows []Row) {
	for len(rows) < limit && x.Ready() {
		_, c := x.ready.Pop()
		c.rank = 0
		for _, e := range c.rows[:min(len(c.rows), limit)] {
			rows = append(rows, Row{ID: e.id, Key: c.key})
		}
	}
	return rows
}

// Checked records a look at rows from Checks or Oldest. Those not in found are gone.
func (x *Index) Checked(asked []Row, found map[int64]Row, now int64) {
	for len(asked) > 0 {
		n := 1
		for n < len(asked) && asked[n].Key == asked[0].Key {
			n++
		}
		x.refresh(x.chains[asked[0].Key], asked[:n], found, now)
		asked = asked[n:]
	}
}

func (x *Index) refresh(c *chain, asked []Row, found map[int64]Row, now int64) {
	var kept []entry
	var firstDue int64
	seen := 0
	for ; seen < len(c.rows) && len(asked) > 0; seen++ {
		e := c.rows[seen]
		if e.id != asked[0].ID { // It was released during the look.
			kept = append(kept, e)
			continue
		}
		asked = asked[1:]
		if e.held {
			c.held--
		}
		r, exists := found[e.id]
		switch {
		case !exists:
			c.pause = 0
		case r.Key != c.key: // It was edited, or another row has its id.
			x.stale = true
		case r.Due == 0:
			c.wary = c.wary || e.held
			kept = append(kept, entry{id: e.id, size: r.Size})
		case r.Holds:
			kept = append(kept, entry{id: e.id, size: r.Size, held: true})
			c.held++
			if firstDue == 0 || r.Due < firstDue {
				firstDue = r.Due
			}
		default:
			x.Add(r, now)
		}
	}
	c.rows = c.rows[seen-len(kept):]
	copy(c.rows, kept)
	if c.check = 0; c.held > 0 {
		x.schedule(c, now, firstDue)
	}
	x.update(c, now)
}
