package outboxforwarder_test

import (
	"context"
	"strings"
	"testing"
	"time"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

// as returns the outbox as a new role sees it, which has only these grants.
func (o *outbox) as(grants ...string) *outbox { return outboxIn(o.t, o.poolAs(grants...), "") }

func (o *outbox) poolAs(grants ...string) *pgxpool.Pool {
	role := "outbox_" + strings.ReplaceAll(uuid.NewString(), "-", "")
	o.exec(`create role ` + role)
	o.t.Cleanup(func() {
		_, err := o.pool.Exec(context.Background(), `drop owned by `+role+`; drop role `+role)
		assert.NoError(o.t, err)
	})
	for _, grant := range append(grants, "usage on schema pgmill", "select on pgmill.migrations") {
		o.exec(`grant ` + grant + ` to ` + role)
	}
	return testenv.Connect(o.t, o.url(), func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["role"] = role })
}

func TestTheDocumentedGrantsAreEnough(t *testing.T) {
	o := newOutbox(t)
	writer := o.as("insert on pgmill.outbox")
	writer.write(keyed("a", "a1"))
	writer.write(keyed("b", "b1"), keyed("c", "bad"))
	writer.exec(`select pgmill.publish('orders', '1')`)

	c := to(&broker{refuse: refusing(pgmill.Permanent(errRefused), "bad")})
	c.Retention = time.Hour
	forwarder := o.as("select, insert, update, delete on pgmill.outbox, pgmill.outbox_sent, pgmill.destinations", "select on pgmill.pauses")
	forwarder.run(c)
	forwarder.settles(0, 1)
	pruned, err := forwarder.admin.PruneSent(t.Context(), 0)
	require.NoError(t, err)
	assert.EqualValues(t, 3, pruned)
}

func TestOldWritersNeedNoGrantOnTheOutbox(t *testing.T) {
	o := newOutbox(t)
	newStock(t, o.url(), wsql.DefaultPostgreSQLSchema{})
	_, err := o.admin.Adopt(t.Context(), outboxforwarder.Stock{})
	require.NoError(t, err)
	o.as("insert on watermill_forwarder_topic", "usage on watermill_forwarder_topic_offset_seq").exec(
		`insert into watermill_forwarder_topic (uuid, payload, transaction_id) values ('x', '{"destination_topic": "a"}', pg_current_xact_id())`)
	assert.EqualValues(t, 1, o.stats().Pending)
}
