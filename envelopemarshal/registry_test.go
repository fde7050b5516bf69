package envelopemarshal_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	em "github.com/pgmill/pgmill/envelopemarshal"
)

type (
	HTTPCallbackReceived struct{}
	Level2Reached        struct{}
	SyncedToAPIV12       struct{}
	ShippedV0            struct{}
	ShippedV01           struct{}
	Changed[T any]       struct{ Value T }
)

func convert[From, To any]() em.Registration {
	return em.Upcast(func(From) (to To, err error) { return to, nil })
}

func TestNamesAreDerivedFromModuleAndType(t *testing.T) {
	t.Parallel()
	m, err := em.New(
		em.Derived[HTTPCallbackReceived]("Webhooks"),
		em.Derived[*Level2Reached]("LoyaltyProgram"),
		em.Derived[SyncedToAPIV12]("crm"),
	)
	require.NoError(t, err)
	assert.Equal(t, map[string][]int{
		"webhooks.http-callback-received": {1},
		"loyalty-program.level2-reached":  {1},
		"crm.synced-to-api":               {12},
	}, m.Versions())
}

func TestRenamingAPinnedTypeChangesNothingOnTheWire(t *testing.T) {
	t.Parallel()
	type Before struct{ N int }
	type AfterV7 struct{ N int }
	old, renamed := em.MustNew(em.Contract[Before]("a.b", 2)), em.MustNew(em.Contract[AfterV7]("a.b", 2))
	first, err := old.Marshal(Before{1})
	require.NoError(t, err)
	second, err := renamed.Marshal(AfterV7{1})
	require.NoError(t, err)

	var read AfterV7
	require.NoError(t, renamed.Unmarshal(first, &read))
	assert.Equal(t, AfterV7{1}, read)
	for _, perMessage := range []string{"messageId", "occurredAt"} {
		second.Metadata[perMessage] = first.Metadata[perMessage]
	}
	assert.Equal(t, first.Metadata, second.Metadata)
	assert.Equal(t, first.Payload, second.Payload)
}

func TestMistakesFailAtRegistration(t *testing.T) {
	t.Parallel()
	type (
		A struct{}
		B struct{}
		C struct{}
	)
	a, b, c := em.Contract[A]("x.y", 1), em.Contract[B]("x.y", 2), em.Contract[C]("x.y", 3)
	codec := em.Codec{ContentType: "text/plain", Marshal: json.Marshal, Unmarshal: json.Unmarshal}
	for reason, registrations := range map[string][]em.Registration{
		"already registered":      {a, em.Contract[*A]("x.z", 1)},
		"are taken":               {a, em.Contract[B]("x.y", 1)},
		`"" must be`:              {em.Contract[A]("", 1)},
		`"x.*" must be`:           {em.Contract[A]("x.*", 1)},
		`"x..y" must be`:          {em.Contract[A]("x..y", 1)},
		`"shop/orders.a" must be`: {em.Derived[A]("shop/orders")},
		`".a" must be`:            {em.Derived[A]("")},
		"at most 240":             {em.Contract[A](strings.Repeat("x", 241), 1)},
		"the version is 0":        {em.Contract[A]("x.y", 0)},
		"V0 is not":               {em.Derived[ShippedV0]("x")},
		"V01 is not":              {em.Derived[ShippedV01]("x")},
		"generic":                 {em.Derived[Changed[A]]("x")},
		"concrete":                {em.Contract[error]("x.y", 1)},
		"need a contract":         {a, convert[A, B]()},
		"different names":         {a, em.Contract[B]("x.z", 2), convert[A, B]()},
		"cycle":                   {a, b, convert[A, B](), convert[B, A]()},
		"fork":                    {a, b, c, convert[A, B](), convert[A, C](), convert[B, C]()},
		"no Upcast":               {a, b, c, convert[A, B]()},
		"function is nil":         {a, b, em.Upcast[A, B](nil)},
		"it is nil":               {nil},
		"needs a ContentType":     {em.Encode(em.Codec{ContentType: "text/plain"})},
		"registered twice":        {em.Encode(codec), em.Encode(codec)},
	} {
		_, err := em.New(registrations...)
		assert.ErrorIs(t, err, pgmill.ErrConfig, reason)
		assert.ErrorContains(t, err, reason)
		assert.Panics(t, func() { em.MustNew(registrations...) })
	}
}
