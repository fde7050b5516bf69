package intake

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"hash/fnv"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// The row of a source remembers this many messages, which fit in one page.
	remembered, printSize = 512, 8
	// A queue that has room takes this much before it is asked again. The bytes
	// also bound a transaction.
	roomRows, roomBytes = 1000, 16 << 20
)

var errNotInTurn = errors.New("another replica has taken the subscription over")

// Stream stores one subscription's messages. It is not safe for concurrent use.
type Stream struct {
	*Intake
	// source is empty if all replicas store at once.
	source, owner string
	confirm       func() error
	outage        retry.Outage

	turn   string // Empty until it is taken, and after a failure.
	recent []byte // The fingerprints in the source's row, oldest first.
	// resuming holds until the first message that an earlier turn has not stored.
	resuming bool
	// rows and bytes are what was stored since the queue last had room.
	rows, bytes int
}

// Stream returns the stream of a source that the broker delivers to one replica
// at a time. confirm fails if the broker has turned to another replica.
func (in *Intake) Stream(source string, confirm func() error) *Stream {
	return &Stream{Intake: in, source: source, confirm: confirm, rows: roomRows,
		outage: retry.Outage{Logger: in.Logger, What: "store incoming messages"}}
}

// AwaitRoom pauses while the queue has enough ready work, but for no longer than
// the broker will wait for an ack. So a full queue still takes a trickle.
func (s *Stream) AwaitRoom(ctx context.Context, patience time.Duration) {
	if s.rows < roomRows && s.bytes < roomBytes {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// If the database is in trouble, Store will say so.
	if s.Queue.AwaitRoom(ctx) == nil {
		s.rows, s.bytes = 0, 0
	}
}

// Store returns nil once every message is in the queue or a dead letter. It keeps
// trying until ctx ends.
func (s *Stream) Store(ctx context.Context, items []Delivery) error {
	attempt, cancel := Lingering(ctx)
	defer cancel()
	for limit := len(items); len(items) > 0; {
		done, err := s.storeSome(attempt, items[:min(limit, len(items))])
		switch {
		case err == nil:
			s.outage.Over()
		case isRefusal(err) && limit > 1:
			limit = 1
			continue
		case isRefusal(err):
			if err = s.bury(attempt, items[0], "Postgres refused to queue the message: "+failure.Text(err)); err == nil {
				done = 1
			}
		}
		if items = items[done:]; err != nil {
			s.turn = "" // A new token also keeps this attempt from committing late.
			if !s.outage.Wait(ctx, err) {
				return context.Cause(ctx)
			}
		}
	}
	return nil
}

// storeSome stores or skips the first items, and returns how many.
func (s *Stream) storeSome(ctx context.Context, items []Delivery) (int, error) {
	if s.turn == "" && s.source != "" {
		if err := s.takeTurn(ctx, items); err != nil {
			return 0, err
		}
	}
	if first := fingerprint(items[0]); s.resuming && first != nil {
		if items[0].Again && s.remembers(first) {
			return 1, nil
		}
		s.resuming = false
	}
	recent, n, size := slices.Clone(s.recent), 0, 0
	for n < len(items) && size < roomBytes && (n == 0 || !s.resuming) {
		recent, size = append(recent, fingerprint(items[n])...), size+len(items[n].Message.Payload)
		n++
	}
	recent = recent[max(0, len(recent)-remembered*printSize):]
	b := sidepool.NewBatch()
	s.Queue.Add(b, items[:n])
	if s.source != "" {
		b.Queue(s.Schema.SQL(fenceSQL), s.Service, s.source, s.turn, append([]byte{}, recent...))
	}
	if err := s.DB.Send(ctx, b); err != nil {
		if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.TableName == "intakes" {
			err = errNotInTurn
		}
		return 0, err
	}
	s.Queue.Committed(ctx)
	s.recent, s.rows, s.bytes = recent, s.rows+n, s.bytes+size
	return n, nil
}

func (s *Stream) takeTurn(ctx context.Context, inHand []Delivery) error {
	turn := wire.NewID()
	var recent []byte
	b := sidepool.NewBatch()
	b.Queue(s.Schema.SQL(takeSQL), s.Service, s.source, s.owner, turn).QueryRow(sidepool.Into(&recent))
	if err := s.DB.Send(ctx, b); err != nil {
		return err
	}
	// Only now does the broker's word count: any successor takes its turn later.
	if err := s.confirm(); err != nil {
		return err
	}
	if !bytes.Equal(recent, s.recent) {
		s.resuming = true
		if s.recent != nil { // The attempt that failed has committed after all.
			for i := range inHand {
				inHand[i].Again = true
			}
		}
	}
	s.turn, s.recent = turn, append([]byte{}, recent...)
	return nil
}

func (s *Stream) remembers(wanted []byte) bool {
	for known := range slices.Chunk(s.recent, printSize) {
		if bytes.Equal(known, wanted) {
			return true
		}
	}
	return false
}

// fingerprint is nil for a message without an id, which cannot be told from its like.
func fingerprint(d Delivery) []byte {
	if d.Message.UUID == "" {
		return nil
	}
	h := fnv.New64a()
	_, _ = h.Write(binary.BigEndian.AppendUint32([]byte(d.Topic+"\x00"+d.Message.UUID), crc32.ChecksumIEEE(d.Message.Payload)))
	return h.Sum(nil)
}

// isRefusal reports whether Postgres objects to a row's content, and not to the statement.
func isRefusal(err error) bool {
	code := pgerr.Code(err)
	return pgerrcode.IsDataException(code) || pgerrcode.IsProgramLimitExceeded(code) || code == pgerrcode.RaiseException ||
		pgerrcode.IsIntegrityConstraintViolation(code) && code != pgerrcode.UniqueViolation
}

// bury makes a dead letter. If Postgres refuses that too, its headers are packed away.
func (s *Stream) bury(ctx context.Context, d Delivery, reason string) error {
	msg, err := d.Message, s.Queue.Refuse(ctx, d, reason)
	if isRefusal(err) {
		packed := message.Metadata{"base64Headers": base64.StdEncoding.EncodeToString(wire.AppendHeaders(nil, msg.UUID, msg.Metadata))}
		err = s.Queue.Refuse(ctx, Delivery{Topic: d.Topic, Message: &message.Message{Metadata: packed, Payload: msg.Payload}}, reason)
	}
	if err == nil {
		s.Logger.Error("An incoming message is a dead letter", errors.New(reason),
			watermill.LogFields{"topic": d.Topic, "message_uuid": msg.UUID})
	}
	return err
}
