package faults

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) {
	ServeIfReplica()
	testenv.Main(m)
}

// shortRun deals a deck once, over few messages.
func shortRun(t *testing.T, config Config) *Report {
	t.Helper()
	config.Seed, config.Rounds, config.Faults, config.Progress, config.Logs = 1, 1, len(config.deck), t.Output(), io.Discard
	config.Messages, config.Rate = 300, 80
	report, err := Run(t.Context(), config)
	require.NoError(t, err)
	t.Log(report)
	require.NoError(t, report.failure)
	return report
}

func TestPromisesHoldUnderFaults(t *testing.T) {
	report := shortRun(t, Config{deck: []*kind{kill, terminate, cutCommit, silence, readOnly, lagging, frozen, refused}})

	require.NoError(t, report.Err())
	assert.Regexp(t, `\nfaults=8 messages=\d{3,} lost=0 duplicated=0 reordered=0$`, report.String())
}

// Each part of this breaks one promise from outside the product.
const breakPromises = `
	create table stash (message jsonb, headers jsonb);
	grant all on stash to app;
	create function tamper() returns trigger language plpgsql as $$
	begin
		-- One key for all, so that one message holds up the rest.
		new.headers := new.headers || '{"aggregateId": "all"}';
		if pg_trigger_depth() > 1 or new.headers->>'messageId' like 'planted%' then
			return new;
		end if;
		case new.msg_id % 20
		when 1 then new.message := new.message || '{"at": "2001-01-01T00:00:00Z"}';
		when 2 then new.message := '"unreadable"';
		when 3 then insert into pgmq.q_queue (vt, message, headers) select new.vt, new.message, new.headers from generate_series(1, 2);
		when 10 then insert into public.stash values (new.message, new.headers); return null;
		else null;
		end case;
		return new;
	end $$;
	create trigger tamper before insert on pgmq.q_queue for each row execute function tamper();
	-- A stashed message follows the next of its key.
	create function unstash() returns trigger language plpgsql as $$
	begin
		with late as (
			delete from public.stash where message->'key' = new.message->'key' and message->'version' < new.message->'version' returning *)
		insert into pgmq.q_queue (vt, message, headers) select now(), * from late;
		return null;
	end $$;
	create trigger unstash after insert on pgmq.q_queue for each row execute function unstash();
	alter table pgmill.inbox drop constraint inbox_pkey;

	-- Some timers are due at once, and the others can be neither moved nor cancelled.
	create function hurry() returns trigger language plpgsql as $$
	begin
		new.due_at := now() + case when new.seq % 3 = 0 then interval '0' else interval '2 s' end;
		return new;
	end $$;
	create trigger hurry before insert on pgmill.intent_timers for each row execute function hurry();
	create or replace function pgmill.withdraw_intents(ids text[], own text, for_good boolean, out started text, out existed boolean)
		language sql as $$ select null, false $$;

	-- A schedule does not move on after an occurrence's first run.
	create function stay() returns trigger language plpgsql as $$ begin new.next_at := old.next_at; return new; end $$;
	create trigger stay before update on pgmill.intent_schedules for each row
		when (new.last_at is distinct from old.last_at) execute function stay();

	-- One process claims a row, and another acks it.
	insert into pgmill.queue (service, topic, headers, message) values ('other', 'other', '{}', '');
	set local application_name = 'holder';
	update pgmill.queue set read_ct = 1;
	set local application_name = 'stale';
	delete from pgmill.queue`

func TestEveryCheckFailsWhenItsPromiseIsBroken(t *testing.T) {
	report := shortRun(t, Config{services: []serviceName{onQueue}, deck: []*kind{poison}, sabotage: breakPromises, verdict: 4 * time.Second})

	assert.ErrorContains(t, report.Err(), "broken promises")
	for name, count := range map[string]int{
		"lost": report.lost, "phantom": report.phantom, "duplicated": report.duplicated, "reordered": report.reordered,
		"early": report.early, "uncancelled": report.uncancelled, "repeated": report.repeated, "stalled": report.stalled,
		"stale": report.stale, "requeued": report.requeued, "set-aside": report.setAside,
	} {
		assert.Positive(t, count, name)
	}
}

func TestMessagesThatPassByANewHandlerAreLost(t *testing.T) {
	report := shortRun(t, Config{services: []serviceName{onLocal}, deck: []*kind{rollback}, verdict: 2 * time.Second, sabotage: `
		create function pass_by() returns trigger language plpgsql as
			$$ begin new.headers := new.headers || '{"pgmill-only": "journal"}'; return new; end $$;
		create trigger pass_by before insert on pgmill.queue for each row when (new.topic = 'local.note') execute function pass_by()`})

	assert.Positive(t, report.lost)
}
