// Package dispatch handles fetched messages in order per key, with retries and
// dead letters, for the transports whose servers offer neither.
//
// Such a transport lets one replica of a service consume at a time. A Session
// lasts as long as this replica is the one: the transport pushes messages in
// their order, and hears of each once it is handled or has to be buried. A
// message that waits for a retry stays in memory, holds back its key and takes
// no worker. Whatever is unsettled when a session ends is delivered to the next.
package dispatch

import (
	"context"
	"hash/crc32"
	"maps"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/telemetry"
)

const (
	// MaxHeld is how many messages a transport fetches, at most, to get past
	// those that wait behind failing keys.
	MaxHeld = 65535
	// MaxHeldBytes is the same bound in bytes.
	MaxHeldBytes = 64 << 20

	// forgetAfter is when a retry that never came is taken to have happened on
	// another replica.
	forgetAfter = 24 * time.Hour
)

// Handler handles a message that was published to topic. It returns soon after
// the message's context ends.
type Handler func(topic string, msg *message.Message) error

// Item is a fetched message.
type Item struct {
	Topic   string
	Message *message.Message
	// Tag is the transport's number for the item. It rises within a session.
	Tag int64
	// Edition tells apart sendings of one message, such as a replay. It stays
	// the same when the message is fetched again.
	Edition string

	lane    lane
	outages int
}

// Size returns about how much memory the item's message takes.
func (it *Item) Size() int {
	size := len(it.Message.Payload)
	for k, v := range it.Message.Metadata {
		size += len(k) + len(v)
	}
	return size
}

// lane is a key, or the tag of a message without one.
type lane struct {
	key string
	tag int64
}

type identity struct {
	id, topic, edition string
	sum                uint32
}

func (it *Item) identity() identity {
	return identity{it.Message.UUID, it.Topic, it.Edition, crc32.ChecksumIEEE(it.Message.Payload)}
}

// record is how a message has failed so far.
type record struct {
	failures int
	due      time.Time
	reason   error
}

// Dispatcher starts sessions, and remembers failures from one to the next.
type Dispatcher struct {
	config Config
	handle Handler
	place  *telemetry.Place
	logger watermill.LoggerAdapter

	mu      sync.Mutex // Guards records. It may be taken while a session's is held.
	records map[identity]record
}

// New returns a dispatcher. config has its defaults filled in.
func New(config Config, handle Handler, place *telemetry.Place, logger watermill.LoggerAdapter) *Dispatcher {
	return &Dispatcher{config: config, handle: handle, place: place, logger: logger, records: map[identity]record{}}
}

func (d *Dispatcher) recall(it *Item) record {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.records) == 0 {
		return record{}
	}
	return d.records[it.identity()]
}

func (d *Dispatcher) remember(it *Item, r record) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.records[it.identity()] = r
}

func (d *Dispatcher) forget(it *Item) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.records, it.identity())
}

func (d *Dispatcher) forgetOld() {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.records, func(_ identity, r record) bool { return time.Since(r.due) > forgetAfter })
}

// Deliver calls handle with msg under ctx, as one traced operation.
func Deliver(ctx context.Context, place *telemetry.Place, handle Handler, topic string, msg *message.Message) error {
	ctx, op := place.Process(ctx, msg)
	ctx = delivery.Begin(ctx, msg)
	delivery.SetOrigin(ctx, delivery.Origin{Topic: topic})
	// The original may be delivered again, so it keeps its own context.
	attempt := &message.Message{UUID: msg.UUID, Metadata: msg.Metadata, Payload: msg.Payload}
	attempt.SetContext(ctx)
	err := handle(topic, attempt)
	op.End(ctx, err)
	return err
}
