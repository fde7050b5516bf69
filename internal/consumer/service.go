package consumer

import (
	"context"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
)

// Unwanted is what becomes of a message whose topic no replica has a handler for.
type Unwanted uint8

const (
	// Bury makes it a dead letter. It suits a queue that asked for the topic.
	Bury Unwanted = iota
	// Skip acks it. It suits a queue that carries every topic for several readers.
	Skip
	// Keep leaves it in the plain table as unrouted, until the topic has a handler.
	Keep
)

// Service is one replica's view of the service that it belongs to.
//
// During a deploy the replicas have different handlers, so each records its own
// in the database, and every claim reads those that this one lacks. A message is
// acked only when all of them have had it. Otherwise it goes back with a note of
// who has, and holds its key, until a replica with the others takes it.
type Service struct {
	Name   string
	Schema schema.Schema
	// Handlers lists this replica's by topic, under names from HandlerName.
	Handlers map[string][]string
	// Batched holds the topics whose messages are wanted in batches.
	Batched map[string]bool
	// Retired names handlers that messages need not wait for.
	Retired []string
	// RetireAfter is how long messages wait for a handler that no replica runs.
	RetireAfter time.Duration
	Unwanted    Unwanted
	// Ping, if set, says whether the transport's own server answers.
	Ping   func(context.Context) error
	Logger watermill.LoggerAdapter

	logged memo.Map[[2]string, struct{}] // The notices that have been given.
}

// RelayPrefix starts the name of a handler that only serves running replicas. Once
// none has it, nobody is owed a message, so it makes no dead letters.
const RelayPrefix = "pgmill.broadcast."

// HandlerName returns name in a form that can be recorded.
func HandlerName(name string) string {
	const longest = 200
	clean := strings.ReplaceAll(failure.Storable(name[:min(len(name), longest)]), "\n", " ")
	if clean != name {
		clean += fmt.Sprintf(" (%08x)", crc32.ChecksumIEEE([]byte(name)))
	}
	return clean
}

// others are the recorded handlers that a replica lacks, by topic.
type others map[string][]other

type other struct {
	name string
	// gone is when it was found that no replica runs it any more, or nil.
	gone *time.Time
}

// queueOthers reads the others. It follows a claim, so whoever published a
// claimed message after a replica had started, that replica's handlers are among them.
func (c *Consumer) queueOthers(b *pgx.Batch) (apply func(*job)) {
	found := others{}
	b.Queue(c.sql.others).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			var topic string
			var o other
			if err := rows.Scan(&topic, &o.name, &o.gone); err != nil {
				return err
			}
			found[topic] = append(found[topic], o)
		}
		return rows.Err()
	})
	return func(j *job) { j.Value.others = found }
}

// needs is what a message still needs.
type needs struct {
	// here lists this replica's handlers that have yet to run, elsewhere those that
	// only other replicas run, and gone those that nobody runs any more.
	here, elsewhere, gone []string
	// batch says that it may share a turn with other messages.
	batch bool
	// wanted says that its topic has, or had, any handler.
	wanted bool
}

func (s *Service) needs(cl *claim) needs {
	had, only := cl.Had.List(), cl.Only.List()
	due := func(name string) bool {
		return !slices.Contains(had, name) && (only == nil || slices.Contains(only, name))
	}
	n := needs{here: s.Handlers[cl.Topic]}
	if n.wanted = len(n.here) > 0; had != nil || only != nil {
		n.here = slices.DeleteFunc(slices.Clone(n.here), func(name string) bool { return !due(name) })
	}
	// A dead letter that is sent again before its handler is back must not just vanish.
	inVain := cl.Replayed && len(n.here) == 0
	for _, o := range cl.others[cl.Topic] {
		if o.gone != nil && o.gone.Before(cl.stored.EnqueuedAt) && !inVain {
			continue
		}
		switch n.wanted = true; {
		case !due(o.name) || slices.Contains(s.Retired, o.name):
		case o.gone == nil:
			n.elsewhere = append(n.elsewhere, o.name)
		case !strings.HasPrefix(o.name, RelayPrefix):
			n.gone = append(n.gone, o.name)
		}
	}
	n.batch = len(n.here) > 0 && len(n.elsewhere)+len(n.gone) == 0 && s.Batched[cl.Topic]
	return n
}

// finish is called when this replica's handlers have had a message. It sets its
// fate unless it may be acked, and reports whether it leaves the queue.
func (s *Service) finish(cl *claim) bool {
	n := cl.needs
	switch {
	case len(n.elsewhere) > 0:
		cl.fate, cl.Awaits = awaiting, queue.NamesOf(n.elsewhere)
		s.notice("Leaving messages for a handler that only other replicas have run", cl.Topic, n.elsewhere[0])
	case len(n.gone) > 0:
		cl.fate, cl.Awaits, cl.Handler = owed, "", n.gone[0]
		cl.failure = fmt.Errorf("no replica runs handler %q any more; the topic's other handlers have had the message", n.gone[0])
	case n.wanted:
		return true
	case s.Unwanted == Skip:
		s.notice("Skipping a topic that no handler is subscribed to", cl.Topic, "")
		return true
	case s.Unwanted == Keep:
		cl.fate, cl.Awaits, cl.Error = unrouted, "", ""
		s.notice("No handler is subscribed to the topic, keeping its messages as unrouted", cl.Topic, "")
	default:
		cl.fate, cl.Awaits, cl.failure = owed, "", fmt.Errorf("no handler is subscribed to topic %.200q", cl.Topic)
	}
	cl.Had = queue.NamesOf(slices.Compact(slices.Sorted(slices.Values(slices.Concat(cl.Had.List(), n.here)))))
	return cl.fate == owed
}

// notice logs something once for a topic and handler.
func (s *Service) notice(text, topic, handler string) {
	s.logged.Get([2]string{topic, handler}, func() struct{} {
		s.Logger.Info(text, watermill.LogFields{"topic": topic, "handler": handler})
		return struct{}{}
	})
}

// pairs returns this replica's handlers and, index by index, their topics.
func (s *Service) pairs() (topics, handlers []string) {
	for _, topic := range slices.Sorted(maps.Keys(s.Handlers)) {
		for _, name := range s.Handlers[topic] {
			topics, handlers = append(topics, topic), append(handlers, name)
		}
	}
	return topics, handlers
}

func (s *Service) othersSQL() string {
	topics, handlers := s.pairs()
	for i := range topics {
		handlers[i] += "\n" + topics[i]
	}
	return s.Schema.SQL(`select topic, handler, gone_at from {{schema}}.handlers where service = `) + queue.Literal(s.Name) +
		` and (handler || E'\n' || topic <> all(` + textArray(handlers) + `)) is true`
}

// dueSQL says when this replica may claim a row. It leaves alone one that awaits
// only handlers which other replicas still run. It takes an unrouted one whose
// topic it handles, which has kept its id and so its place in its key's order.
func (s *Service) dueSQL(q queue.Queue) string {
	const awaits = `headers->>'` + queue.AwaitsHeader + `'`
	elsewhere := `(select jsonb_object_agg(topic, names) from (
		select topic, jsonb_agg(handler) as names from (` + s.othersSQL() + `) as other
		where gone_at is null and handler <> all(` + textArray(s.Retired) + `) group by topic) as running)`
	due := `case when read_ct > 0 and ` + awaits + ` <> ''
		and (` + elsewhere + ` -> ` + q.TopicOf() + `) ?& string_to_array(` + awaits + `, E'\n') then 'infinity'`
	if s.Unwanted == Keep {
		due += ` when ` + queue.IsUnrouted + ` and ` + q.TopicOf() + ` = any(` + textArray(slices.Sorted(maps.Keys(s.Handlers))) + `) then now()`
	}
	return due + ` else vt end`
}

func textArray(items []string) string {
	literals := make([]string, len(items))
	for i, item := range items {
		literals[i] = queue.Literal(item)
	}
	return `array[` + strings.Join(literals, ", ") + `]::text[]`
}
