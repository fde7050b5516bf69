package entries

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/queue"
)

const (
	defaultLimit = 100
	// A read returns at most so many entries, and about so many bytes of messages.
	readEntries, readBytes = 1000, 32 << 20
)

// Page is a part of a listing.
type Page struct {
	// Entries go table by table, and within each in the order of their rows. The
	// entries of one outbox row stay together, even beyond the limit.
	Entries []Entry
	// Next is the Cursor of the next page. It is empty on the last.
	Next string
	// CutShort says that time ran out before the page was full. Next goes on from there.
	CutShort bool
	// Unsure says that some entries that are shown as ready may be blocked.
	Unsure bool
	// Errors has one for each table that could not be read.
	Errors []error
}

// List returns a page of the entries that match.
func (s *Set) List(ctx context.Context, f Filter) (Page, error) {
	scans, err := s.resume(f, s.newBudget())
	if err != nil {
		return Page{}, err
	}
	page, limit, bytes := Page{Errors: s.errorsFor(f)}, cmp.Or(f.Limit, defaultLimit), int64(0)
	for _, sc := range scans {
		for !sc.done {
			if full := len(page.Entries) >= limit || bytes >= readBytes; full || sc.budget.spent() {
				page.Next, page.CutShort = sc.cursor(), !full
				return page, nil
			}
			found, size, err := s.read(ctx, sc, limit-len(page.Entries))
			if err := s.endsAll(ctx, sc, err, &page.Errors); err != nil {
				return Page{}, err
			}
			page.Entries, bytes, page.Unsure = append(page.Entries, found...), bytes+size, page.Unsure || sc.unsure
		}
	}
	return page, nil
}

// Find is List for a search that few entries match. It gives every table a share
// of the time, and so cannot be continued.
func (s *Set) Find(ctx context.Context, f Filter) (page Page, err error) {
	scans, err := s.scans(f, s.newBudget(), true)
	if err != nil {
		return Page{}, err
	}
	page.Errors = s.errorsFor(f)
	limit := cmp.Or(f.Limit, defaultLimit)
	err = s.inTurns(ctx, scans, &page.Errors, func(sc *scan) error {
		if len(page.Entries) >= limit {
			page.CutShort, sc.done = true, true
			return nil
		}
		found, _, err := s.read(ctx, sc, limit-len(page.Entries))
		page.Entries, page.Unsure = append(page.Entries, found...), page.Unsure || sc.unsure
		return err
	})
	page.CutShort = page.CutShort || slices.ContainsFunc(scans, func(sc *scan) bool { return !sc.done })
	return page, err
}

// Related finds the entries of a message, and of those that it caused.
func (s *Set) Related(ctx context.Context, messageID string, limit int) (Page, error) {
	return s.Find(ctx, Filter{related: messageID, States: States(), NewestFirst: true, Limit: limit})
}

// All yields every entry that matches, however long that takes. After the error
// of a table that cannot be read, it goes on with the next.
func (s *Set) All(ctx context.Context, f Filter) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		scans, err := s.resume(f, &budget{})
		if err != nil {
			yield(Entry{}, err)
			return
		}
		for _, err := range s.errorsFor(f) {
			if !yield(Entry{}, err) {
				return
			}
		}
		for _, sc := range scans {
			for limit := cmp.Or(f.Limit, defaultLimit) + 1; !sc.done; limit = readEntries {
				found, _, err := s.read(ctx, sc, limit)
				if err != nil {
					if sc.done = true; !yield(Entry{}, sc.failed(ctx, err)) || isGeneral(ctx, err) {
						return
					}
				}
				for _, e := range found {
					if !yield(e, nil) {
						return
					}
				}
			}
		}
	}
}

// Collect returns the entries of All up to the filter's limit, with the errors on the way.
func (s *Set) Collect(ctx context.Context, f Filter) (found []Entry, err error) {
	for e, failed := range s.All(ctx, f) {
		if failed != nil {
			err = errors.Join(err, failed)
			continue
		}
		if n := len(found); n >= cmp.Or(f.Limit, defaultLimit) && (e.Store != Outbox || e.Row != found[n-1].Row) {
			break
		}
		found = append(found, e)
	}
	return found, err
}

// cursor says where the scan stands.
func (s *scan) cursor() string {
	return base64.RawURLEncoding.EncodeToString([]byte(s.order() + "\x00" + s.after))
}

// resume returns the scans that remain after the filter's cursor.
func (s *Set) resume(f Filter, b *budget) ([]*scan, error) {
	scans, err := s.scans(f, b, true)
	if err != nil || f.Cursor == "" {
		return scans, err
	}
	decoded, err := base64.RawURLEncoding.DecodeString(f.Cursor)
	order, after, ok := strings.Cut(string(decoded), "\x00")
	scans = slices.DeleteFunc(scans, func(sc *scan) bool { return sc.order() < order })
	if err == nil && len(scans) > 0 && scans[0].order() == order {
		scans[0].after = after
	}
	if err != nil || !ok {
		return nil, failure.Config("Cursor", "%.64q is not the Next of a page", f.Cursor)
	}
	return scans, nil
}

// listed is an entry with what it takes to read its message.
type listed struct {
	Entry
	id, position string
	size         int64
}

// read returns the scan's next entries, which may be none, and the size of their messages.
func (s *Set) read(ctx context.Context, sc *scan, limit int) (entries []Entry, bytes int64, err error) {
	limit = min(limit, readEntries)
	var found []listed
	err = s.look(ctx, func(tx pgx.Tx) error {
		return sc.step(ctx, tx, func() (stopped string, err error) {
			p := sc.params()
			rows, _ := tx.Query(ctx, `select id, position, size, row, tail, place, service, state, message_id, topic, key, cause, attempts,
				reason, handler, created, at, case when state in ('retrying', 'scheduled') then due end,
				case when state = 'blocked' then blocker else '' end, case when state = 'blocked' then awaits else '' end`+
				sc.matching(sc.window(p), p)+sc.orderBy(byEntry, false)+` fetch first (`+p.add(limit, "int")+`) rows with ties`, *p...)
			if found, err = pgx.CollectRows(rows, sc.scanEntry); err != nil {
				return "", err
			}
			more := len(found) >= limit
			for i := 0; sc.filter.WithMessage && i < len(found); i++ {
				if bytes >= readBytes && found[i].position != found[i-1].position {
					found, more = found[:i], true
					break
				}
				bytes += found[i].size
			}
			if more {
				stopped = found[len(found)-1].position
			}
			if sc.filter.WithMessage && len(found) > 0 {
				found, err = sc.withMessages(ctx, tx, found)
			}
			return stopped, err
		})
	})
	if err != nil {
		return nil, 0, err
	}
	for _, l := range found {
		l.Paused = s.PlacePaused(l.Store, l.Schema, l.Place)
		entries = append(entries, l.Entry)
	}
	return entries, bytes, nil
}

func (t *table) scanEntry(row pgx.CollectableRow) (l listed, err error) {
	var created, at, due pgtype.Timestamptz
	var awaits queue.Names
	err = row.Scan(&l.id, &l.position, &l.size, &l.Row, &l.Ref, &l.Place, &l.Service, &l.State, &l.MessageID, &l.Topic, &l.Key, &l.CausedBy, &l.Attempts,
		&l.Reason, &l.Handler, &created, &at, &due, &l.BlockedBy, &awaits)
	l.Ref, l.Store, l.Schema, l.Awaits = t.prefix+l.Ref, t.store, t.schema, awaits.List()
	l.Created, l.At, l.Due = Time(created), Time(at), Time(due)
	if l.BlockedBy != "" {
		l.BlockedBy = t.prefix + l.BlockedBy
	}
	return l, err
}

// Time returns the nearest time that Go can write as JSON. Null is the zero time.
func Time(t pgtype.Timestamptz) time.Time {
	switch latest := time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC); {
	case t.InfinityModifier == pgtype.Infinity, t.Time.After(latest):
		return latest
	case t.Time.Before(time.Time{}):
		return time.Time{}
	}
	return t.Time.UTC()
}

// withMessages reads the entries' messages. It drops an entry whose row has gone.
func (t *table) withMessages(ctx context.Context, tx pgx.Tx, found []listed) ([]listed, error) {
	ids := make([]string, len(found))
	for i, l := range found {
		ids[i] = l.id
	}
	var p params
	decoders := map[string]func(Entry) *message.Message{}
	rows, _ := tx.Query(ctx, `select `+t.id.name+`::text, `+t.body+` from `+t.name+` as t where `+t.withIDs(ids, &p), p...)
	defer rows.Close()
	for rows.Next() {
		var id string
		dest, done := t.decode()
		if err := rows.Scan(append([]any{&id}, dest...)...); err != nil {
			return nil, err
		}
		decoders[id] = done
	}
	found = slices.DeleteFunc(found, func(l listed) bool { return decoders[l.id] == nil })
	for i, l := range found {
		found[i].Message = decoders[l.id](l.Entry)
		found[i].MessageID = found[i].Message.UUID
	}
	return found, rows.Err()
}
