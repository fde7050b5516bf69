package entries

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
)

const (
	// A window grows between these sizes while it takes less than windowTime.
	minWindow, maxWindow = 250, 32_000
	windowTime           = 40 * time.Millisecond
	// minRows are read however long they take, so that the answers about a small
	// database do not depend on how busy it is.
	minRows = 5000
	// maxHolders bounds the keys that are remembered as held back.
	maxHolders = 20_000
)

// budget says when a call should stop reading.
type budget struct {
	deadline time.Time // Zero means never.
	rows     int
}

func (b *budget) spent() bool {
	return !b.deadline.IsZero() && b.rows >= minRows && time.Now().After(b.deadline)
}

// scan walks through one table, a window at a time.
type scan struct {
	*table
	filter Filter
	budget *budget

	// The window is the rows beyond the position after, up to last. Before the first
	// row and between windows, they are empty.
	after, last string
	// stop, if set, is the last position to read.
	stop                 string
	size                 int
	checked, final, done bool

	// holders has the first row that holds back each lane, as far as ahead has read.
	// ahead is nil if blocked entries need not be told from ready ones.
	holders map[string]int64
	ahead   *scan
	// unsure says that some holders were not seen, so a ready entry may be blocked.
	unsure bool
}

func newScan(t *table, f Filter, b *budget, tellBlocked bool) *scan {
	s := &scan{table: t, filter: f, budget: b, size: minWindow, holders: map[string]int64{}}
	if tellBlocked && t.holds != "" && (f.wants(Ready) || f.wants(Blocked)) {
		s.ahead = newScan(t, Filter{}, b, false)
		s.ahead.checked = true
	}
	return s
}

// orderBy returns the scan's order, or its reverse. format is as in eachSorted.
func (s *scan) orderBy(format string, reverse bool) string {
	if s.filter.NewestFirst != reverse {
		format += ` desc`
	}
	return ` order by ` + s.eachSorted(format)
}

// The formats for orderBy, of rows and of entries.
const byRow, byEntry = `t.%[1]s`, `entry.sort_%[2]d`

// between returns the condition for the rows that are yet to be read, up to last if it is set.
func (s *scan) between(last string, p *params) string {
	beyond, upTo := ` > `, ` <= `
	if s.filter.NewestFirst {
		beyond, upTo = ` < `, ` >= `
	}
	condition := s.rowsOf(s.filter, p)
	if s.after != "" {
		condition += ` and ` + s.compare(beyond, s.after, p)
	}
	if last != "" {
		condition += ` and ` + s.compare(upTo, last, p)
	}
	return condition
}

// window returns the query for the rows of the open window.
func (s *scan) window(p *params) string {
	return `select * from ` + s.name + ` as t where ` + s.between(s.last, p)
}

// params starts the arguments of a statement on entries.
func (s *scan) params() *params {
	holders, _ := json.Marshal(s.holders) // A map of numbers always marshals.
	return &params{string(holders)}
}

// matching returns the from and where clauses for the entries of rows that match the filter.
func (s *scan) matching(rows string, p *params) string {
	return ` from ` + s.entries(rows) + ` where ` + s.filter.where(s.table, p)
}

// step calls read with a window open, unless the table has no more rows. read
// returns the position at which it stopped, or nothing if it has read the window.
func (s *scan) step(ctx context.Context, tx pgx.Tx, read func() (stopped string, err error)) error {
	began := time.Now()
	if err := s.checkPolicies(ctx, tx); err != nil {
		return err
	}
	if s.last == "" {
		if err := s.open(ctx, tx); err != nil || s.done {
			return err
		}
	}
	stopped, err := read()
	if err != nil {
		return err
	}
	if stopped != "" && stopped != s.last {
		s.after = stopped
		return nil
	}
	s.after, s.last, s.done = s.last, "", s.final
	if took := time.Since(began); took < windowTime {
		s.size = min(4*s.size, maxWindow)
	} else if took > 4*windowTime {
		s.size = max(s.size/2, minWindow)
	}
	return nil
}

var errHidden = errors.New("row-level security hides rows from this role; give it a policy with using (true), or disable it on the table")

// checkPolicies keeps a table whose rows are hidden from passing for an empty one.
func (s *scan) checkPolicies(ctx context.Context, tx pgx.Tx) error {
	if s.checked {
		return nil
	}
	var hidden bool
	err := tx.QueryRow(ctx, `select `+sidepool.HidesRows(`$1::text::regclass`), s.name).Scan(&hidden)
	if s.checked = err == nil; hidden {
		return errHidden
	}
	return err
}

func (s *scan) open(ctx context.Context, tx pgx.Tx) error {
	var p params
	var rows int
	next := `select ` + s.eachSorted(byRow) + ` from ` + s.name + ` as t where ` + s.between(s.stop, &p) + s.orderBy(byRow, false)
	err := tx.QueryRow(ctx, `select rows, `+s.position()+` from (select count(*) over () as rows, * from (`+
		next+` limit `+p.add(s.size, "int")+`) as t`+s.orderBy(byRow, true)+` limit 1) as t`, p...).Scan(&rows, &s.last)
	if s.done = errors.Is(err, pgx.ErrNoRows); s.done {
		return nil
	}
	s.budget.rows, s.final = s.budget.rows+rows, rows < s.size
	if err != nil || s.ahead == nil {
		return err
	}
	return s.findHolders(ctx, tx)
}

// findHolders reads on from the table's start, until it has passed the open window.
func (s *scan) findHolders(ctx context.Context, tx pgx.Tx) error {
	number := func(position string) int64 {
		n, _ := strconv.ParseInt(position, 10, 64)
		return n
	}
	upTo := number(s.last)
	if s.filter.NewestFirst {
		upTo = cmp.Or(number(s.after), math.MaxInt64)
	}
	a := s.ahead
	a.size = max(a.size, s.size)
	for first := true; !a.done && (a.after == "" || number(a.after) < upTo); first = false {
		if s.unsure = s.unsure || !first && s.budget.spent(); s.unsure {
			return nil
		}
		err := a.step(ctx, tx, func() (string, error) {
			var p params
			query := `select ` + s.lane() + `, min(t.` + s.id.name + `)` + s.from(a.window(&p)) + ` and (` + s.holds + `) and ` + s.key + ` <> ''`
			if s.filter.Key != "" {
				query += ` and ` + s.key + ` = ` + p.add(s.filter.Key, "text")
			}
			var lane string
			var id int64
			rows, _ := tx.Query(ctx, query+` group by 1`, p...)
			_, err := pgx.ForEachRow(rows, []any{&lane, &id}, func() error {
				if _, known := s.holders[lane]; !known && len(s.holders) < maxHolders {
					s.holders[lane] = id
				} else if !known {
					s.unsure = true
				}
				return nil
			})
			return "", err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
