package faults

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) {
	ServeIfNode()
	testenv.Main(m)
}

type testLog struct{ t *testing.T }

func (l testLog) Write(line []byte) (int, error) {
	l.t.Logf("%s", line)
	return len(line), nil
}

func makeRun(t *testing.T, config Config) *Report {
	t.Helper()
	config.Seed, config.Progress, config.Logs = 1, testLog{t}, io.Discard
	report, err := Run(t.Context(), config)
	require.NoError(t, err)
	t.Log(report)
	return report
}

func TestPromisesHoldUnderEveryKindOfFault(t *testing.T) {
	t.Parallel()
	report := makeRun(t, Config{Messages: 3000, Faults: len(kinds), Rounds: 2, Mix: map[Road]int{PGMQ: 5, AMQP: 3, Intents: 1}})

	require.NoError(t, report.Err())
	assert.Len(t, report.faults, len(kinds))
	assert.Len(t, report.messages, len(roads))
	assert.Regexp(t, `\nfaults=9 messages=\d{4,} lost=0 duplicated=0 reordered=0$`, report.String())
}

// breakRun makes rounds of one fault each until the checker objects, which
// seldom takes more than one or two.
func breakRun(t *testing.T, road Road, config Config) *Report {
	t.Helper()
	config.Rounds, config.Faults, config.Messages, config.Mix = 30, 30, 30*400, map[Road]int{road: 1}
	report := makeRun(t, config)
	require.NoError(t, report.failure)
	require.ErrorContains(t, report.Err(), "broken promises")
	return report
}

// slowEffects makes it likely that a consumer has messages in hand when a fault strikes.
const slowEffects = `
	create function dawdle() returns trigger language plpgsql as $$ begin perform pg_sleep(0.03); return null; end $$;
	create trigger dawdle after insert on effects execute function dawdle();`

func TestCheckerCatchesBrokenFencingOfMessages(t *testing.T) {
	t.Parallel()
	// Every claim gets the same number, so a stale worker's statements still match.
	report := breakRun(t, PGMQ, Config{deck: []kind{silence}, target: consumer, sabotage: slowEffects + `
		create function same_claim() returns trigger language plpgsql as
			$$ begin new.read_ct := 1; return new; end $$;
		create trigger z_same_claim before update on pgmq.q_ledger for each row execute function same_claim()`})

	assert.Positive(t, report.stale)
	assert.Zero(t, report.duplicated, "the inbox hides it from the effects")
}

func TestCheckerCatchesBrokenFencingOfIntents(t *testing.T) {
	t.Parallel()
	report := breakRun(t, Intents, Config{deck: []kind{pause}, target: runner, sabotage: `
		create or replace function road_intents.complete_intent(intent text, stamp timestamptz) returns void
			language sql as $$ delete from road_intents.intents where id = intent $$`})

	assert.Positive(t, report.duplicated)
}

func TestCheckerCatchesABrokenInboxMark(t *testing.T) {
	t.Parallel()
	report := breakRun(t, PGMQ, Config{deck: []kind{cutCommit}, target: consumer, sabotage: `
		alter table road_pgmq.inbox drop constraint inbox_pkey`})

	assert.Positive(t, report.duplicated)
}

func TestCheckerCatchesBrokenOrder(t *testing.T) {
	t.Parallel()
	report := breakRun(t, PGMQ, Config{deck: []kind{terminate}, target: consumer, unordered: true})

	assert.Positive(t, report.reordered)
	assert.Zero(t, report.lost+report.duplicated)
}

func TestCheckerCatchesLostInventedAndSetAsideMessages(t *testing.T) {
	t.Parallel()
	// On their way into the queue, some messages get another id and some become unreadable.
	report := breakRun(t, PGMQ, Config{deck: []kind{terminate}, target: forwarder, sabotage: `
		create function tamper() returns trigger language plpgsql as $$
		begin
			case new.msg_id % 100
			when 1 then new.headers := new.headers || jsonb_build_object('messageId', gen_random_uuid());
			when 2 then new.message := '"no entry"';
			when 3 then insert into pgmq.q_ledger (vt, message, headers) select new.vt, new.message, new.headers from generate_series(1, 2);
			else null;
			end case;
			return new;
		end $$;
		create trigger tamper before insert on pgmq.q_ledger for each row execute function tamper()`})

	assert.Positive(t, report.lost)
	assert.Positive(t, report.phantom)
	assert.Positive(t, report.setAside)
	assert.Positive(t, report.requeued)
}
