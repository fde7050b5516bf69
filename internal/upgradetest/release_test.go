package upgradetest

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	lastReleased = 7

	shop, billing    = "upgrade-shop", "upgrade-billing"
	placed, returned = "upgrade.placed", "upgrade.returned"
)

var (
	storedAt  = time.Date(2027, 1, 2, 17, 15, 0, 0, time.UTC)
	timestamp = regexp.MustCompile(`\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d`)
)

// fixture returns a file of testdata as if it had been stored five minutes ago.
func fixture(t *testing.T, name string) string {
	text, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	shift := time.Since(storedAt.Add(5 * time.Minute)).Truncate(time.Second)
	return timestamp.ReplaceAllStringFunc(string(text), func(stamp string) string {
		layout := strings.Replace(time.DateTime, " ", stamp[len(time.DateOnly):][:1], 1)
		at, err := time.Parse(layout, stamp)
		require.NoError(t, err)
		return at.Add(shift).Format(layout)
	})
}

// database has the last release's schema. The application's role has no grants yet.
type database struct {
	*testing.T
	owner, app *pgxpool.Pool
	role       string
}

func released(t *testing.T) *database {
	url := testenv.URL(t)
	d := &database{T: t, owner: testenv.Connect(t, url), role: "app_" + strings.ToLower(rand.Text())}
	steps, err := pgmill.Migrations("")
	require.NoError(t, err)
	for _, step := range steps[:lastReleased] {
		d.exec(step.SQL)
	}
	d.exec(`create table effects (n bigint generated always as identity, consumer text, id text); create role ` + d.role)
	t.Cleanup(func() { d.exec(`drop owned by ` + d.role + `; drop role ` + d.role) })
	d.app = testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["role"] = d.role })
	return d
}

func (d *database) exec(sql string) {
	d.Helper()
	_, err := d.owner.Exec(context.Background(), sql)
	require.NoError(d, err)
}

func (d *database) grant(grants ...string) {
	d.Helper()
	for _, grant := range grants {
		d.exec(`grant ` + grant + ` to ` + d.role)
	}
}

// upgraded loads a fixture, gives the role the grants, and only then migrates.
func upgraded(t *testing.T, name string, grants ...string) *database {
	d := released(t)
	d.exec(fixture(t, name+".sql"))
	d.grant("insert on effects", "usage on schema pgmill", "select on pgmill.migrations")
	d.grant(grants...)
	require.NoError(t, pgmill.Migrate(t.Context(), d.owner))
	return d
}

// apply is every handler. It also checks that the payload is what was published.
func (d *database) apply(consumer string, msg *message.Message) error {
	if msg.UUID == "waiting-json" {
		assert.JSONEq(d, `{"total": 12}`, string(msg.Payload))
	} else {
		assert.Equal(d, "\x00\xff"+msg.UUID, string(msg.Payload))
	}
	ctx, exec := msg.Context(), d.app.Exec
	if consumer != "audit" {
		exec = pgmill.Tx(ctx).Exec
	}
	_, err := exec(ctx, `insert into effects (consumer, id) values ($1, $2)`, consumer, msg.UUID)
	return err
}

// applied returns what a consumer has applied in both releases, in order.
func (d *database) applied(consumer string) []string {
	rows, _ := d.owner.Query(d.Context(), `select id from effects where consumer = $1 order by n`, consumer)
	ids, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(d, err)
	return ids
}

func (d *database) eventually(check func(c *assert.CollectT)) {
	d.Helper()
	require.EventuallyWithT(d, check, time.Minute, 100*time.Millisecond)
}

// awaitApplied waits until a consumer has applied each of the ids once, and no other.
// Those of one key must be in order.
func (d *database) awaitApplied(consumer string, ids ...string) {
	d.Helper()
	d.eventually(func(c *assert.CollectT) { assert.ElementsMatch(c, ids, d.applied(consumer), consumer) })
	applied := d.applied(consumer)
	for i, id := range applied {
		if ahead, ok := strings.CutPrefix(id, "behind-"); ok {
			assert.Contains(d, applied[:i], ahead, consumer)
		}
		if id == "waiting" {
			assert.NotContains(d, applied[:i], "unsent", consumer)
		}
	}
}

func (d *database) admin() *admin.Admin {
	a, err := admin.New(d.Context(), d.owner, admin.Config{})
	require.NoError(d, err)
	return a
}

// awaitListed waits until an operator sees just these entries, those of a service apart.
func (d *database) awaitListed(apart string, want ...string) {
	d.Helper()
	a := d.admin()
	d.eventually(func(c *assert.CollectT) {
		var listed []string
		for e, err := range a.All(d.Context(), admin.Filter{}) {
			require.NoError(c, err)
			line := fmt.Sprintf("%s is %s", e.MessageID, e.State)
			if e.State == admin.Dead || e.State == admin.Parked || e.State == admin.Kept {
				line += ": " + e.Reason
			}
			if e.Place != apart && !slices.Contains(listed, line) {
				listed = append(listed, line)
			}
		}
		assert.ElementsMatch(c, want, listed)
	})
}

// resume has an operator send on whatever is set aside or waits for its time.
func (d *database) resume() {
	a := d.admin()
	_, err := a.Apply(d.Context(), admin.Retry, admin.Filter{States: []admin.State{admin.Dead, admin.Parked, admin.Kept}}, nil)
	require.NoError(d, err)
	_, err = a.Apply(d.Context(), admin.RunNow, admin.Filter{}.For(admin.RunNow), nil)
	require.NoError(d, err)
}

// releasedBroker declares what the last release did, fills the queues, and returns the URL.
func releasedBroker(t *testing.T) string {
	url := testenv.AMQPURL(t)
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	ch, err := conn.Channel()
	require.NoError(t, err)
	require.NoError(t, ch.Confirm(false))

	for _, topic := range []string{placed, returned} {
		require.NoError(t, ch.ExchangeDeclare(topic+".v1", amqp.ExchangeFanout, true, false, false, false, nil))
		require.NoError(t, ch.ExchangeDeclare(topic+".all", amqp.ExchangeFanout, true, false, false, false, nil))
		require.NoError(t, ch.ExchangeBind(topic+".all", "", topic+".v1", false, nil))
		t.Cleanup(func() {
			for _, suffix := range []string{"", ".v1", ".all"} {
				assert.NoError(t, ch.ExchangeDelete(topic+suffix, false, false))
			}
		})
	}
	for queue, bound := range map[string]bool{shop: true, billing: true, shop + ".error": false, shop + ".unrouted": false} {
		arguments := amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic}
		if bound {
			arguments[amqp.SingleActiveConsumerArg] = true
		}
		_, err := ch.QueueDeclare(queue, true, false, false, false, arguments)
		require.NoError(t, err)
		t.Cleanup(func() {
			_, err := ch.QueueDelete(queue, false, false, false)
			assert.NoError(t, err)
		})
	}

	var letters []struct {
		Queue, Exchange, RoutingKey, MessageID, ContentType string
		Headers                                             amqp.Table
		Body                                                []byte
	}
	require.NoError(t, json.Unmarshal([]byte(fixture(t, "amqp.json")), &letters))
	// A message must come by its own exchange, and yet reach one queue alone.
	for _, l := range letters {
		if l.Exchange != "" {
			require.NoError(t, ch.QueueBind(l.Queue, "", placed+".all", false, nil))
		}
		sent, err := ch.PublishWithDeferredConfirm(l.Exchange, l.RoutingKey, false, false, amqp.Publishing{
			MessageId: l.MessageID, ContentType: l.ContentType, Headers: l.Headers, Body: l.Body, DeliveryMode: amqp.Persistent,
		})
		require.NoError(t, err)
		require.True(t, sent.Wait())
		require.NoError(t, ch.QueueUnbind(l.Queue, "", placed+".all", nil))
	}
	for _, queue := range []string{shop, billing} {
		require.NoError(t, ch.QueueBind(queue, "", placed+".all", false, nil))
	}
	return url
}
