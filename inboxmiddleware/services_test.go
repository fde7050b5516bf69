package inboxmiddleware_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/testenv"
)

// oldMark is how an instance from before there were services marks a message.
const oldMark = `insert into pgmill.inbox (consumer, message_id) values ('test', $1::text) on conflict do nothing`

// as applies messages for a service, together if there are several.
func (f *fixture) as(service string, ids ...string) error {
	var msgs []*message.Message
	for _, id := range ids {
		msgs = append(msgs, delivered(f.t.Context(), id, delivery.Origin{Service: service}))
	}
	return errors.Join(f.Batch("test", func(ctx context.Context, msgs []*message.Message) (err error) {
		for _, msg := range msgs {
			err = errors.Join(err, write(ctx, service+" "+msg.UUID))
		}
		return err
	})(msgs)...)
}

func TestServicesWithOneConsumerNameEachApplyOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	concurrently(12, func(i int) {
		service := []string{"mailer", "crm", `"{,}`}[i%3]
		assert.NoError(t, errors.Join(f.as(service, "a"), f.as(service, "b", "c", "a")))
	})
	assert.ElementsMatch(t, []string{"mailer a", "mailer b", "mailer c", "crm a", "crm b", "crm c", `"{,} a`, `"{,} b`, `"{,} c`}, f.effects())
	marks, err := f.Marks(t.Context(), "b")
	require.NoError(t, err)
	require.Len(t, marks, 3)
	assert.ElementsMatch(t, []string{"mailer", "crm", `"{,}`}, []string{marks[0].Service, marks[1].Service, marks[2].Service})
}

func TestAMarkWithoutAServiceCountsForAllAndTheOtherWayRound(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	_, err := f.observer.Exec(t.Context(), oldMark, "stored")
	require.NoError(t, err)
	require.NoError(t, errors.Join(f.as("", "plain"), f.as("crm", "stored"), f.as("crm", "stored", "plain", "named"), f.as("", "named"), f.as("", "named", "plain")))
	assert.Equal(t, []string{" plain", "crm named"}, f.effects())

	f.open(f.url, inboxmiddleware.Config{Service: "crm"})
	require.NoError(t, f.as("another-group", "named"))
	assert.Len(t, f.effects(), 2, "Config.Service comes first")
}

func TestAnOldAndANewInstanceWaitForEachOthersMarks(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{Service: "crm"})
	old, err := f.observer.Begin(t.Context())
	require.NoError(t, err)
	defer old.Rollback(t.Context())
	_, err = old.Exec(t.Context(), oldMark, "old first")
	require.NoError(t, err)
	result := start(func() error { return f.as("", "old first") })
	f.awaitBlocked()
	require.NoError(t, old.Commit(t.Context()))
	require.NoError(t, receive(t, result))
	assert.Empty(t, f.effects())

	require.NoError(t, f.consume("pgx", func(*message.Message) error {
		result = start(func() error {
			tag, err := f.observer.Exec(t.Context(), oldMark, "new first")
			assert.Zero(t, tag.RowsAffected())
			return err
		})
		f.awaitBlocked()
		return nil
	})(newMessage("new first")))
	require.NoError(t, receive(t, result))
}

func TestMarksAndGrantsFromBeforeThereWereServicesStillWork(t *testing.T) {
	t.Parallel()
	url, role := testenv.BareURL(t), "app_"+rand.Text()
	f := &fixture{t: t, url: url, observer: testenv.Connect(t, url)}
	migrations, err := pgmill.Migrations("")
	require.NoError(t, err)
	for _, m := range migrations[:7] {
		f.exec(m.SQL)
	}
	f.exec(fmt.Sprintf(`create role %[1]q; grant usage on schema pgmill to %[1]q; grant all on all tables in schema pgmill to %[1]q;
		alter default privileges revoke execute on functions from public;
		insert into pgmill.inbox (consumer, message_id) values ('test', 'stored')`, role))
	require.NoError(t, pgmill.Migrate(t.Context(), f.observer))
	f.open(url, inboxmiddleware.Config{Service: "crm"}, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["role"] = role })

	handle := f.consume("pgx", func(msg *message.Message) error {
		assert.Equal(t, "new", msg.UUID)
		testenv.Eventually(t, "a heartbeat", func() bool { return scalar[bool](f, `select exists (table pgmill.heartbeats)`) })
		return nil
	})
	require.NoError(t, errors.Join(handle(newMessage("stored")), handle(f.leased("new", 4*time.Second))))
	assert.Equal(t, []string{"new", "stored"}, f.marked())
}

func TestAServicePrunesOnlyItsOwnMarks(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	const crm = `c'r\m`
	require.NoError(t, errors.Join(f.as("mailer", "mailer's", "shared"), f.as(crm, "own", "shared"), f.as("", "anyone's")))
	f.exec(`update pgmill.inbox set applied_at = now() - interval '1 day'`)
	prune := func(service string) {
		f.open(f.url, inboxmiddleware.Config{Service: service})
		_, err := f.Prune(t.Context(), time.Hour)
		require.NoError(t, err)
	}

	prune(crm)
	assert.Equal(t, []string{"mailer's", "shared"}, f.marked())
	prune("mailer")
	assert.Empty(t, f.marked())
}
