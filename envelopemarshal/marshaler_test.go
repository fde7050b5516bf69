package envelopemarshal_test

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/pgmill/pgmill"
	em "github.com/pgmill/pgmill/envelopemarshal"
)

type (
	PricedV1 struct{ Euros int }
	PricedV2 struct{ Cents int }
	PricedV3 struct {
		Cents    int
		Currency string
	}
	Withdrawn struct{ SKU string }
)

var errNegative = errors.New("negative price")

// The upcasters stand before their contracts, and mix values and pointers.
var catalog = em.MustNew(
	em.Upcast(func(old *PricedV2) (*PricedV3, error) { return &PricedV3{old.Cents, "EUR"}, nil }),
	em.Upcast(func(old PricedV1) (PricedV2, error) {
		if old.Euros < 0 {
			return PricedV2{}, errNegative
		}
		return PricedV2{old.Euros * 100}, nil
	}),
	em.Derived[PricedV1]("catalog"), em.Derived[PricedV2]("catalog"), em.Derived[PricedV3]("catalog"),
	em.Derived[Withdrawn]("catalog"),
)

func marshal(t *testing.T, m *em.Marshaler, v any, headers ...string) *message.Message {
	t.Helper()
	msg, err := m.Marshal(v)
	require.NoError(t, err)
	for i := 0; i < len(headers); i += 2 {
		msg.Metadata.Set(headers[i], headers[i+1])
	}
	return msg
}

func TestEveryVersionIsReadAsTheNewest(t *testing.T) {
	t.Parallel()
	assert.Equal(t, []int{1, 2, 3}, catalog.Versions()["catalog.priced"])
	for _, event := range []any{PricedV1{3}, &PricedV2{300}, PricedV3{300, "EUR"}} {
		var got PricedV3
		require.NoError(t, catalog.Unmarshal(marshal(t, catalog, event), &got))
		assert.Equal(t, PricedV3{300, "EUR"}, got)
	}
}

func TestOnlyWhatNoDeployCanMendIsPermanent(t *testing.T) {
	t.Parallel()
	for want, err := range map[error]error{
		em.ErrUnknownVersion:     catalog.Unmarshal(marshal(t, catalog, PricedV3{}, "version", "4"), new(PricedV3)),
		em.ErrUnknownContentType: catalog.Unmarshal(marshal(t, catalog, PricedV3{}, "contentType", "text/xml"), new(PricedV3)),
		em.ErrUnknownContract:    catalog.Unmarshal(marshal(t, catalog, PricedV3{}), new(Level2Reached)),
		errNegative:              catalog.Unmarshal(marshal(t, catalog, PricedV1{-1}), new(PricedV3)),
	} {
		assert.ErrorIs(t, err, want)
		assert.False(t, pgmill.IsPermanent(err), "%v", err)
	}

	broken := marshal(t, catalog, PricedV3{})
	broken.Payload = []byte("{")
	assert.True(t, pgmill.IsPermanent(catalog.Unmarshal(broken, new(PricedV3))))
	requireBadHeader(t, catalog.Unmarshal(marshal(t, catalog, Withdrawn{}), new(PricedV3)), "name")
}

func TestMisuseIsAnError(t *testing.T) {
	t.Parallel()
	msg := marshal(t, catalog, PricedV3{})
	assert.ErrorIs(t, catalog.Unmarshal(msg, new(PricedV2)), em.ErrUnknownVersion, "nothing is cast down")
	assert.ErrorIs(t, catalog.Unmarshal(msg, PricedV3{}), pgmill.ErrConfig)
	assert.ErrorIs(t, catalog.Unmarshal(msg, (*PricedV3)(nil)), pgmill.ErrConfig)
	_, err := catalog.Marshal(nil)
	assert.ErrorIs(t, err, em.ErrUnknownContract)
	_, err = catalog.Marshal((*PricedV3)(nil))
	assert.ErrorContains(t, err, "is nil")
}

type counted struct {
	ID string
	At time.Time
}

func (c counted) EnvelopeID() string                   { return c.ID }
func (c *counted) EnvelopeTime() time.Time             { return c.At }
func (c *counted) EnvelopeAggregate() (string, string) { return "Shelf", "s-1" }

func TestAnEventCanSupplyItsIDTimeAndAggregate(t *testing.T) {
	t.Parallel()
	m := em.MustNew(em.Derived[counted]("stock"))
	msg := marshal(t, m, counted{"c-1", time.Date(2026, 9, 13, 12, 0, 0, 0, time.UTC)})
	assert.Equal(t, "c-1", msg.UUID)
	assert.Equal(t, message.Metadata{
		"messageId": "c-1", "name": "stock.counted", "version": "1", "contentType": "application/json",
		"occurredAt": "2026-09-13T12:00:00.0000000+00:00", "aggregateType": "Shelf", "aggregateId": "s-1",
	}, msg.Metadata)

	before := time.Now().Truncate(time.Microsecond)
	e, err := em.FromMessage(marshal(t, m, counted{}))
	require.NoError(t, err)
	assert.EqualValues(t, 7, uuid.MustParse(e.MessageID).Version())
	assert.WithinRange(t, e.OccurredAt, before, time.Now())
}

func TestTheContentTypeChoosesTheCodec(t *testing.T) {
	t.Parallel()
	note := em.Contract[*wrapperspb.StringValue]("notes.written", 1)
	writer := em.MustNew(em.Encode(protobuf, note), em.Derived[Withdrawn]("catalog"))
	reader := em.MustNew(em.Encode(protobuf), note)
	assert.Equal(t, "application/json", marshal(t, writer, Withdrawn{}).Metadata["contentType"])

	binary := marshal(t, writer, wrapperspb.String("hi"))
	assert.Equal(t, "application/x-protobuf", binary.Metadata["contentType"])
	assert.Equal(t, "\n\x02hi", string(binary.Payload))
	for _, msg := range []*message.Message{
		binary,
		marshal(t, reader, wrapperspb.String("hi"), "contentType", "Application/JSON; charset=utf-8"),
		marshal(t, reader, wrapperspb.String("hi"), "contentType", "application/vnd.note+json"),
	} {
		var got wrapperspb.StringValue
		require.NoError(t, reader.Unmarshal(msg, &got))
		assert.Equal(t, "hi", got.GetValue())
	}
}
