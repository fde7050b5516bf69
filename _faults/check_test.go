package faults

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
)

// In each case key 1 has committed versions 1 to 4 on day 1, and 5 and 6 on day 3.
// apply gives versions their effects, in the order given.
const history = `
	select pgmq.create('queue'), pgmq.create('topics');
	create function day(n int) returns timestamptz return timestamptz '2030-01-01' + n * interval '1 day';
	create procedure apply(handler text, variadic versions int[]) begin atomic
		insert into effects (key, version, at, handler) select 1, v, day(case when v < 5 then 1 else 3 end), handler from unnest(versions) as v;
	end;
	insert into produced (key, version, at) select 1, v, day(case when v < 5 then 1 else 3 end) from generate_series(1, 6) as v;`

func TestAuditExcusesOnlyWhatItMust(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, pgmill.Migrate(t.Context(), pool))
	_, err := pool.Exec(t.Context(), schemaSQL+history)
	require.NoError(t, err)
	a, err := admin.New(t.Context(), pool, admin.Config{})
	require.NoError(t, err)

	const (
		all = `call apply('main', 1, 2, 3, 4, 5, 6);`
		// On day 2, a standby took over that had applied version 2.
		lag  = `insert into lags values (1, day(2), 2);`
		duty = all + `insert into duties values (1, 'copy-1', 1, 5);`
		dead = `call apply('main', 1, 2, 4, 5, 6);
			insert into pgmill.queue_archive (enqueued_at, vt, read_ct, service, topic, headers, message)
			select now(), now(), 1, 'local', 'local.entry', '{"pgmill-reason": "failed"}', `
	)
	for name, c := range map[string]struct {
		events string
		want   findings
	}{
		"nothing wrong":                         {all, findings{}},
		"in the broker at a lagging promotion":  {lag + `call apply('main', 1, 2, 4, 5, 6)`, findings{}},
		"sent again after a lagging promotion":  {lag + `call apply('main', 1, 2, 4, 3, 5, 6)`, findings{}},
		"known only to the old primary":         {lag + all + `insert into effects values (1, 5, day(1), 'main')`, findings{}},
		"lost before and after the promotion":   {lag + `call apply('main', 2, 3, 4, 6)`, findings{lost: 2}},
		"out of order after the promotion":      {lag + `call apply('main', 1, 2, 3, 4, 6, 5)`, findings{reordered: 1}},
		"applied twice across the promotion":    {lag + all + `call apply('main', 3)`, findings{duplicated: 1}},
		"lost at a promotion without a broker":  {`insert into lags values (2, day(2), 2); call apply('main', 1, 2, 4, 5, 6)`, findings{lost: 1}},
		"a destination gets a note twice":       {duty + `call apply('copy-1', 3, 5, 3)`, findings{}},
		"a destination misses a note":           {duty + `call apply('copy-1', 3)`, findings{lost: 1}},
		"a dead letter for its planted trouble": {dead + `'{"key": 1, "version": 3, "trouble": "fails"}'`, findings{}},
		"a dead letter for no such cause":       {dead + `'{"key": 1, "version": 3, "trouble": "fails once"}'`, findings{lost: 1, setAside: 1}},
	} {
		_, err := pool.Exec(t.Context(), `delete from effects; delete from lags; delete from duties; delete from pgmill.queue_archive;`+c.events)
		require.NoError(t, err, name)
		r := &run{pool: pool, admin: a}
		require.NoError(t, r.audit(t.Context()), name)
		assert.Equal(t, c.want, r.report.findings, name)
	}
}
