// Package pgmq holds all the SQL that touches pgmq, and the form that a message
// takes in a queue.
//
// It calls pgmq to create queues. It binds, sends, claims and settles with SQL
// on pgmq's tables, because pgmq's functions plan each statement anew and have
// no fencing and no order per key. The rows stay what any pgmq client expects.
package pgmq

import (
	"crypto/sha256"
	"encoding/base32"
	"regexp"
	"strings"

	"github.com/pgmill/pgmill/internal/failure"
)

// Queue is a queue name that is safe to put in SQL.
type Queue struct{ name string }

// Unrouted keeps the messages whose topic no queue was bound to.
var Unrouted = Queue{"unrouted"}

// Record holds no messages. Its archive is pgmill's record of who wants what.
var Record = Queue{"pgmill_subscriptions"}

const (
	maxName    = 47
	hashLength = 12
	slugLength = maxName - len("__") - hashLength
)

var (
	// pgmq folds case, so only lower case keeps names apart.
	validName = regexp.MustCompile(`^[a-z0-9_.-]{1,47}$`)
	// pgmq refuses "--", and names a queue's indexes and sequence with these endings.
	clashing = regexp.MustCompile(`--|_(pkey|vt_idx|msg_id_seq)$`)
	hashed   = regexp.MustCompile(`__[a-z2-7]{12}$`)
	unsafe   = regexp.MustCompile(`[^a-z0-9]+`)

	validKey     = regexp.MustCompile(`^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$`)
	validPattern = regexp.MustCompile(`^[A-Za-z0-9_*#-]+(\.[A-Za-z0-9_*#-]+)*$`)
	twoWildcards = regexp.MustCompile(`[*#]{2}`)
)

// ParseQueue validates a queue name given in the named setting.
func ParseQueue(field, name string) (Queue, error) {
	if !validName.MatchString(name) || clashing.MatchString(name) {
		return Queue{}, failure.Config(field, "queue name %.80q must be 1 to 47 lower-case letters, digits, _, . or -, without -- and not ending in _pkey, _vt_idx or _msg_id_seq", name)
	}
	if name == Record.name {
		return Queue{}, failure.Config(field, "queue name %q is pgmill's own", name)
	}
	return Queue{name}, nil
}

// TopicQueue returns the queue of any topic. A topic that is a plain queue name
// is its own; any other gets a readable slug and a hash that keeps it apart.
func TopicQueue(topic string) Queue {
	if validName.MatchString(topic) && !clashing.MatchString(topic) && !hashed.MatchString(topic) &&
		!strings.Contains(topic, ".") && topic != Unrouted.name && topic != Record.name {
		return Queue{topic}
	}
	return Queue{slug(topic, slugLength) + hash("topic", topic)}
}

// GroupQueue returns the queue in which a consumer group receives a topic.
func GroupQueue(group, topic string) Queue {
	name := slug(group, slugLength/2) + "_"
	return Queue{name + slug(topic, slugLength-len(name)) + hash("group", group, topic)}
}

func slug(text string, length int) string {
	s := strings.Trim(unsafe.ReplaceAllString(strings.ToLower(text[:min(len(text), 256)]), "_"), "_")
	return strings.TrimRight(s[:min(len(s), length)], "_")
}

func hash(parts ...string) string {
	var all []byte
	for _, part := range parts {
		sum := sha256.Sum256([]byte(part))
		all = append(all, sum[:]...)
	}
	sum := sha256.Sum256(all)
	return "__" + strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:hashLength])
}

// RoutingKey returns the routing key of any topic: itself, if pgmq accepts it.
func RoutingKey(topic string) string {
	if len(topic) <= 255 && validKey.MatchString(topic) && !hashed.MatchString(topic) {
		return topic
	}
	return slug(topic, 200) + hash("topic", topic)
}

// Pattern returns the binding for a topic or, if it has * or #, for a pattern.
func Pattern(field, topic string) (string, error) {
	if !strings.ContainsAny(topic, "*#") {
		return RoutingKey(topic), nil
	}
	if len(topic) > 255 || !validPattern.MatchString(topic) || twoWildcards.MatchString(topic) {
		return "", failure.Config(field, "pattern %.80q must be at most 255 letters, digits, _, -, * or #, in segments with single dots between them and with no two wildcards together", topic)
	}
	return topic, nil
}

// String returns the name.
func (q Queue) String() string { return q.name }

// Table returns the queue's table, qualified and quoted.
func (q Queue) Table() string { return q.table("q_") }

func (q Queue) archive() string { return q.table("a_") }

func (q Queue) table(prefix string) string {
	return `pgmq."` + prefix + strings.ReplaceAll(strings.ToLower(q.name), `"`, `""`) + `"`
}
