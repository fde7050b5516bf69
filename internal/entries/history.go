package entries

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

// remembered is how many of the latest message ids History knows at least.
const remembered = 50_000

// Originals returns the set of the delivered messages that may be sent again.
func (s *Set) Originals() *Set {
	narrowed := *s
	narrowed.tables = nil
	for _, t := range s.tables {
		if original := *t; t.original != "" {
			original.where = cmp.Or(t.where, "true") + ` and ` + t.original
			narrowed.tables = append(narrowed.tables, &original)
		}
	}
	return &narrowed
}

// History yields the delivered messages of some topics that are still kept anywhere
// and may reach a service, oldest first. Each table's own order is kept. A message
// that several have comes once, unless its copies are very far apart. An error ends
// it, since going on would leave a gap.
func (s *Set) History(ctx context.Context, to Service, f Filter, topics []string) iter.Seq2[Entry, error] {
	f.States, f.WithMessage, f.topics = []State{Done, Dead}, true, topics
	return func(yield func(Entry, error) bool) {
		scans, err := s.Originals().scans(f, &budget{}, false)
		if err := errors.Join(append(s.errorsFor(f), err)...); err != nil {
			yield(Entry{}, err)
			return
		}
		next := make(map[*scan][]Entry, len(scans))
		recent, older := map[string]bool{}, map[string]bool{}
		for {
			for _, sc := range scans {
				for len(next[sc]) == 0 && !sc.done {
					if next[sc], _, err = s.read(ctx, sc, readEntries); err != nil {
						yield(Entry{}, sc.failed(ctx, err))
						return
					}
				}
			}
			if scans = slices.DeleteFunc(scans, func(sc *scan) bool { return len(next[sc]) == 0 }); len(scans) == 0 {
				return
			}
			// Rows of one transaction have the same time, and pgmill's ids grow within it.
			first := slices.MinFunc(scans, func(a, b *scan) int {
				return cmp.Or(next[a][0].Created.Compare(next[b][0].Created), cmp.Compare(next[a][0].MessageID, next[b][0].MessageID))
			})
			e := next[first][0]
			next[first] = next[first][1:]
			if id := e.Topic + "\x00" + e.MessageID; !recent[id] && !older[id] && s.reaches(e, to) {
				if recent[id] = true; len(recent) == remembered {
					recent, older = map[string]bool{}, recent
				}
				if !yield(e, nil) {
					return
				}
			}
		}
	}
}

// reaches reports whether an event may go to a service. One on the local transport
// neither gives events to others nor gets theirs.
func (s *Set) reaches(e Entry, to Service) bool {
	const local = "local"
	if e.Store != Outbox || e.Schema == to.Schema && cmp.Or(e.Service, to.Name) == to.Name {
		return true
	}
	if i := slices.IndexFunc(s.Services, func(v Service) bool { return v.Schema == e.Schema && v.Name == e.Service }); i >= 0 {
		return to.Transport != local && s.Services[i].Transport != local
	}
	// A service's outbox need not be in the schema of its record.
	return to.Transport != local || e.Service == to.Name
}

// Copy is a past event for one service. If Only is set, just those handlers get it.
type Copy struct {
	Topic   string
	Message *message.Message
	Only    []string
}

// Enqueue adds copies to the end of a service's queue, all or none.
func (s *Set) Enqueue(ctx context.Context, to Service, copies []Copy) error {
	own := func(c Copy) []string {
		// Its delay has been served.
		delete(c.Message.Metadata, wire.DelayedUntil)
		delete(c.Message.Metadata, wire.DelayedFor)
		if c.Only == nil {
			return []string{CopyHeader, "true"}
		}
		return []string{CopyHeader, "true", queue.OnlyHeader, string(queue.NamesOf(c.Only))}
	}
	if to.PGMQQueue == "" {
		in, err := schema.Parse(to.Schema)
		if err != nil {
			return err
		}
		rows := make([]queue.Row, len(copies))
		for i, c := range copies {
			rows[i] = queue.NewRow(c.Topic, c.Message, own(c)...)
		}
		writer := queue.NewWriter(s.pool, in, to.Name)
		defer writer.Close()
		return writer.Store(ctx, rows)
	}

	q, err := pgmq.ParseQueue("Service", to.PGMQQueue)
	rows := make([]pgmq.Row, len(copies))
	for i := 0; i < len(copies) && err == nil; i++ {
		rows[i], err = (&pgmq.Encoder{Topic: copies[i].Topic, Own: own(copies[i])}).Encode(copies[i].Message)
	}
	if err != nil {
		return err
	}
	defer wake.NewHinter(s.pool, q.Table()).Committed(ctx, txctx.ExecOn(s.pool))
	return s.transact(ctx, writeSQL, func(tx pgx.Tx) error {
		b := &pgx.Batch{}
		for _, statement := range q.Sender().Append(nil, rows) {
			b.Queue(statement.SQL, statement.Args...)
		}
		return tx.SendBatch(ctx, b).Close()
	})
}
