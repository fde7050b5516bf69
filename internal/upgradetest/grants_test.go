package upgradetest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/transport"
)

// mend starts the service shop again and again, and runs the statements that each
// error names, until it starts. It returns all of those.
func (d *database) mend(start func(*transport.Transport) error) (fixes string) {
	try := func() error {
		t, err := transport.Open(d.Context(), d.app, transport.Config{Service: "shop"}, nil)
		if err != nil {
			return err
		}
		defer t.Close()
		return start(t)
	}
	for err := try(); err != nil; err = try() {
		_, fix, found := strings.Cut(err.Error(), "run: ")
		require.True(d, found, "no statement to run in: %v", err)
		require.NotContains(d, fixes, fix, "it did not help")
		d.exec(strings.ReplaceAll(fix, "<this role>", d.role))
		fixes += fix + "\n"
	}
	return fixes
}

// migrateWithQueue does what the migrate command does, after the role got a queue of its own.
func (d *database) migrateWithQueue() {
	d.exec(`select pgmq.create('shop')`)
	d.grant("usage on schema pgmq", all+"all tables in schema pgmq")
	require.NoError(d, pgmill.Migrate(d.Context(), d.owner))
	d.exec(`select pgmq.create('pgmill_subscriptions'), pgmq.create('unrouted')`)
}

// In the last release, a service without an outbox or an inbox needed nothing in pgmill's schema.
func TestAConsumerIsToldAtStartWhichGrantsItLacks(t *testing.T) {
	t.Parallel()
	d := released(t)
	d.migrateWithQueue()
	require.Contains(t, d.mend(func(service *transport.Transport) error {
		if _, err := service.Subscriber().Subscribe(t.Context(), placed); err != nil {
			return err
		}
		return service.Start(t.Context())
	}), "pgmill.handlers")
}

// In the last release, pgmq-queue kept nothing as unrouted.
func TestAForwarderIsToldAtStartThatItCannotKeepUnroutedMessages(t *testing.T) {
	t.Parallel()
	d := released(t)
	d.grant("usage on schema pgmill", "select on pgmill.migrations", all+"pgmill.outbox, pgmill.outbox_sent")
	d.migrateWithQueue()
	require.Contains(t, d.mend(func(service *transport.Transport) error {
		forwarder, err := service.NewForwarder()
		if err != nil {
			return err
		}
		return forwarder.Close()
	}), "q_unrouted")
}
