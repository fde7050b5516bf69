package faults

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/outboxforwarder"
)

const (
	keysPerRoad = 256
	// A transaction writes up to this many messages, for each of up to this many keys.
	maxPerKey, maxKeys = 4, 16
	writersPerProducer = 2

	// One in so many transactions is rolled back, and one in so many messages fails once.
	rollBackEvery = 20
	failEvery     = 500
)

// entry is a message's payload.
type entry struct {
	Key       int32 `json:"key"`
	Version   int32 `json:"version"`
	FailsOnce bool  `json:"failsOnce"`
}

var (
	errNoRoom   = errors.New("the gate is closed, or the consumers are too far behind")
	errRollBack = errors.New("rolled back on purpose")
)

func (a *app) produce(ctx context.Context) error {
	publishers := map[Road]message.Publisher{}
	var weighted []Road
	for road, weight := range a.Mix {
		var err error
		if road == Intents {
			publishers[road], err = intentstore.NewRunner(a.pool, intentConfig, a.logger)
		} else {
			publishers[road], err = outboxforwarder.NewPublisher(a.pool, outboxforwarder.PublisherConfig{Schema: road.schema()}, a.logger)
		}
		if err != nil {
			return err
		}
		weighted = append(weighted, slices.Repeat([]Road{road}, weight)...)
	}
	outage := retry.Outage{Logger: a.logger, What: "produce"}
	for range writersPerProducer {
		a.tasks.Go(func() error {
			for ctx.Err() == nil {
				road := weighted[rand.IntN(len(weighted))]
				// Nothing is repeated after an error: the table says whether it committed.
				switch err := pgmill.InTx(ctx, a.pool, func(ctx context.Context, tx pgx.Tx) error {
					return write(ctx, tx, road, publishers[road])
				}); {
				case err == nil, errors.Is(err, errRollBack):
					outage.Over()
				case errors.Is(err, errNoRoom):
					retry.Sleep(ctx, 25*time.Millisecond)
				default:
					outage.Wait(ctx, err)
				}
			}
			return nil
		})
	}
	return nil
}

// As with an aggregate, the lock on a key's row makes its versions commit in
// order. Transactions on other keys commit in any order.
const advanceKeysSQL = `
	update keys set version = version + $4
	where road = $1 and (select room from gate_state) and key in (
		select key from keys where road = $1 and key >= $2 and key < $3 for update skip locked)
	returning key, version`

const recordProducedSQL = `
	insert into produced (road, id, key, version) select $1, * from unnest($2::uuid[], $3::int[], $4::int[])`

// write is one business transaction.
func write(ctx context.Context, tx pgx.Tx, road Road, publisher message.Publisher) error {
	first, each := rand.IntN(keysPerRoad), 1+rand.Int32N(maxPerKey)
	var (
		key, last      int32
		ids            []string
		keys, versions []int32
		messages       []*message.Message
	)
	rows, _ := tx.Query(ctx, advanceKeysSQL, road, first, first+1+rand.IntN(maxKeys), each)
	_, err := pgx.ForEachRow(rows, []any{&key, &last}, func() error {
		for version := last - each + 1; version <= last; version++ {
			payload, err := json.Marshal(entry{Key: key, Version: version, FailsOnce: rand.IntN(failEvery) == 0})
			if err != nil {
				return err
			}
			msg := message.NewMessageWithContext(ctx, uuid.Must(uuid.NewV7()).String(), payload)
			msg.Metadata.Set("aggregateId", strconv.Itoa(int(key)))
			msg.Metadata.Set("contentType", "application/json")
			messages, ids, keys, versions = append(messages, msg), append(ids, msg.UUID), append(keys, key), append(versions, version)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if len(messages) == 0 {
		return errNoRoom
	}
	if err := publisher.Publish(topic, messages...); err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, recordProducedSQL, road, ids, keys, versions); err != nil {
		return err
	}
	if rand.IntN(rollBackEvery) == 0 {
		return errRollBack
	}
	return nil
}
