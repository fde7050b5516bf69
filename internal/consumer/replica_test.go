package consumer

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// Between a replica's renewal and its judgement, a standby that lags can take
// over, or the process can be frozen.
func TestOnlyAReplicaThatIsStillInTouchRetiresHandlers(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), testenv.Pool(t)
	require.NoError(t, pgmill.Migrate(ctx, pool))
	side := sidepool.Open(pool)
	defer side.Close()
	in, err := schema.Parse("")
	require.NoError(t, err)
	r := &Replica{
		Service: &Service{Name: "shop", Schema: in, Handlers: map[string][]string{"paid": {"own"}}, RetireAfter: time.Minute, Logger: testenv.Logger(t)},
		DB:      side, Unsubscribe: func(context.Context, []string) error { return nil },
	}
	retired := func(meanwhile string) (handlers []string) {
		_, err := pool.Exec(ctx, meanwhile)
		require.NoError(t, err)
		require.NoError(t, r.retire(ctx))
		require.NoError(t, pool.QueryRow(ctx, `select array(select handler from pgmill.handlers where gone_at is not null)`).Scan(&handlers))
		return handlers
	}
	require.NoError(t, r.Join(ctx))
	assert.Empty(t, retired(`
		insert into pgmill.handlers (service, topic, handler) values ('shop', 'paid', 'other');
		update pgmill.handlers set seen_at = now() - interval '1 hour';
		update pgmill.replicas set seen_at = now() - interval '1 hour'`), "its own renewal is gone or old")

	_, err = r.renew(ctx)
	require.NoError(t, err)
	r.server--
	assert.Empty(t, retired(`select`), "it has renewed on another server")

	_, err = r.renew(ctx)
	require.NoError(t, err)
	assert.Equal(t, []string{"other"}, retired(`select`))
}
