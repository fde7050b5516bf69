package wake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
)

const (
	// PollEvery leaves room for the read itself within a pickup of 100 ms.
	PollEvery = 80 * time.Millisecond
	// SweepEvery is how often tables thought empty are polled from their start.
	SweepEvery = 10 * time.Second

	// A poll asks about at most pollTables, which bounds its cost to the database.
	// With more, it asks about those that were busy last, and the others take turns.
	pollTables, busyTables = 64, 16
	// A table that made a poll fail is left out for this long.
	rest = 250 * time.Millisecond

	pollTimeout = 5 * time.Second
	// A locked table fails a poll before it delays the others.
	lockSetting = `lock_timeout = '10ms'`
)

var errOtherServer = errors.New("another server has taken over")

// poller polls on one connection.
type poller struct {
	*hub
	conn *pgx.Conn
	// ownSession says that no pooler shares the session, so that it keeps its settings.
	ownSession bool
	server     int64 // Server.Started at the first poll.
}

// question is an SQL condition under which a watcher is woken.
type question struct {
	watcher *Watcher
	sql     string
}

// poll wakes the watchers whose tables have news, and those whose tables cannot
// be read, so that their readers find out why. It fails only if the connection is of no use.
func (p *poller) poll(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	woken := map[*Watcher]time.Duration{}
	refused := sidepool.Narrow(p.questions(), func(part []question) bool {
		if err != nil {
			return false
		}
		var answers string
		if answers, err = p.ask(ctx, part); pgerr.Code(err) != "" && !pgerr.IsOutage(err) && !p.conn.IsClosed() {
			err = nil
			return true
		}
		for i, answer := range answers {
			if answer == '1' {
				woken[part[i].watcher] = 0
			}
		}
		return false
	})
	for _, q := range refused {
		woken[q.watcher] = rest
	}
	if len(woken) > 0 {
		p.wake(func(w *Watcher) bool {
			pause, chosen := woken[w]
			if pause > 0 {
				w.restUntil = time.Now().Add(pause)
			}
			return chosen
		})
	}
	return err
}

// questions chooses what the next poll asks.
func (h *hub) questions() []question {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	armed := slices.DeleteFunc(slices.Clone(h.watchers), func(w *Watcher) bool { return w.armed == nil || now.Before(w.restUntil) })
	if len(armed) > pollTables {
		slices.SortFunc(armed, func(a, b *Watcher) int { return b.armedAt.Compare(a.armedAt) })
		slices.SortFunc(armed[busyTables:], func(a, b *Watcher) int { return a.polledAt.Compare(b.polledAt) })
		armed = armed[:pollTables]
	}
	questions := make([]question, len(armed))
	for i, w := range armed {
		at := *w.armed
		if w.polledAt = now; at.Empty && now.Sub(w.sweptAt) > SweepEvery {
			at.After, w.sweptAt = 0, now
		}
		sql := fmt.Sprintf(`(select true from %s where %s > %d order by %[2]s limit 1)`, w.table, w.id, at.After)
		if at.Outdated != "" {
			sql += ` or ` + at.Outdated
		}
		questions[i] = question{w, `((` + sql + `) is true)::int`}
	}
	return questions
}

// ask returns a 1 or a 0 for each question. The statement is planned afresh each
// time, because a plan made for an empty table would read all of a full one.
func (p *poller) ask(ctx context.Context, questions []question) (string, error) {
	tests := make([]string, len(questions))
	for i, q := range questions {
		tests[i] = q.sql
	}
	known := p.side.Started()
	var server sidepool.Server
	var answers string
	query := `select ` + sidepool.ServerColumns + `, array_to_string(array[` + strings.Join(tests, ", ") + `], '')`
	if err := p.scan(ctx, query, &server.Started, &server.ReadOnly, &answers); err != nil {
		return "", err
	}
	// A pooler keeps a connection open while the server behind it is replaced, and
	// a server that was replaced may keep its sessions.
	err := p.side.Saw(server)
	if p.server = cmp.Or(p.server, server.Started); p.server != server.Started || known != 0 && known != server.Started {
		err = errOtherServer
	}
	return answers, err
}

// scan reads the row of a query that runs with the lockSetting.
func (p *poller) scan(ctx context.Context, query string, dest ...any) error {
	if p.ownSession {
		return p.conn.QueryRow(ctx, query, pgx.QueryExecModeExec).Scan(dest...)
	}
	results, err := p.conn.PgConn().Exec(ctx, `set local `+lockSetting+`; `+query).ReadAll()
	if err != nil {
		return err
	}
	last := results[len(results)-1]
	return pgx.ScanRow(p.conn.TypeMap(), last.FieldDescriptions, last.Rows[0], dest...)
}
