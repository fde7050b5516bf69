package intentstore_test

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/intentstore"
)

// modelled is what the model believes of one intent.
type modelled struct {
	state               intentstore.State
	attempts, conflicts int
	failure             string
	age                 time.Duration // How long before the test its dispatch began.
	stamp               time.Time     // Of the current hand-over.
	moves               int           // Changes whenever HandedOverAt should; zero until it first does.
}

// A reading is an intent as it was once read, perhaps long ago.
type reading struct {
	intentstore.Intent
	moves int
}

type model struct {
	*world
	random  *rand.Rand
	began   time.Time
	intents map[string]*modelled
	// timers holds the days until each scheduled command is due.
	timers     map[string]int
	dispatcher *intentstore.Runner
	readings   []reading
	latest     map[string]reading
	moves      int
	// effective counts, for each operation, the calls that changed something and those refused.
	effective map[string][2]int
}

func TestStoreFollowsItsStateMachine(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			m := &model{
				world: newWorld(t), random: rand.New(rand.NewPCG(seed, 7)), began: time.Now().Truncate(time.Second),
				intents: map[string]*modelled{}, latest: map[string]reading{}, effective: map[string][2]int{},
			}
			m.timers, m.dispatcher = map[string]int{}, m.runner(intentstore.Config{})
			steps := []func(){
				m.record, m.record, m.claim, m.claim, m.claim, m.takeOver, m.takeOver, m.renew,
				m.fail, m.conflict, m.giveBack, m.keep, m.complete, m.giveAgain, m.giveAgain, m.discard,
				m.record, m.scheduleLater, m.cancel, m.passDay,
			}
			for range 600 {
				if len(m.readings) == 0 {
					m.record()
				} else {
					steps[m.random.IntN(len(steps))]()
				}
				m.compare()
			}
			require.Len(t, m.effective, 15)
			for op, counts := range m.effective {
				require.NotContains(t, counts, 0, "%s should have been both accepted and refused", op)
			}
		})
	}
}

func (m *model) id() string { return string(rune('a' + m.random.IntN(4))) }

// pick returns a reading that is up to date more often than not.
func (m *model) pick() reading {
	if r, ok := m.latest[m.id()]; ok && m.random.IntN(4) > 0 {
		return r
	}
	return m.readings[m.random.IntN(len(m.readings))]
}

// holder returns the intent of which h is the current hand-over, if it is in one of the states.
func (m *model) holder(h intentstore.HandOver, states ...intentstore.State) *modelled {
	if i := m.intents[h.ID]; i != nil && i.stamp.Equal(h.Stamp) && slices.Contains(states, i.state) {
		return i
	}
	return nil
}

var open = []intentstore.State{intentstore.Pending, intentstore.HandedOver, intentstore.Running}

func (m *model) expect(op string, want, got bool) bool {
	require.Equal(m.t, want, got, op)
	counts := m.effective[op]
	if got {
		counts[0]++
	} else {
		counts[1]++
	}
	m.effective[op] = counts
	return got
}

// accepted tells a refusal from any other error.
func (m *model) accepted(err, refusal error) bool {
	if !errors.Is(err, refusal) {
		require.NoError(m.t, err)
	}
	return err == nil
}

func (m *model) move(i *modelled) {
	m.moves++
	i.moves = m.moves
}

func (m *model) record() {
	id, age := m.id(), time.Duration(m.random.IntN(3))*2*time.Hour
	require.NoError(m.t, m.store.Record(m.t.Context(), intentstore.Command{ID: id, Topic: topic, RecordedAt: m.began.Add(-age)}))
	delete(m.timers, id)
	if fresh := m.intents[id] == nil; m.expect("record", fresh, fresh) {
		m.intents[id] = &modelled{state: intentstore.Pending, attempts: 1, age: age}
		delete(m.latest, id)
	}
}

// withdraw checks the result of a call that replaces or cancels a command, and
// reports whether it took effect.
func (m *model) withdraw(op, id string, err error) bool {
	running := m.intents[id] != nil && m.intents[id].state == intentstore.Running
	if m.expect(op, !running, m.accepted(err, intentstore.ErrStarted)) {
		delete(m.intents, id)
		delete(m.timers, id)
	}
	return !running
}

// target returns an id, and often that of a running command.
func (m *model) target() string {
	id := m.id()
	if i := m.intents[id]; i == nil || i.state != intentstore.Running {
		return m.id()
	}
	return id
}

func (m *model) scheduleLater() {
	id, days := m.target(), 1+m.random.IntN(2)
	if m.withdraw("schedule", id, m.dispatcher.Publish(topic, later(m.t.Context(), id, "", time.Duration(days)*day))) {
		m.timers[id] = days
	}
}

func (m *model) cancel() {
	id := m.target()
	there := m.intents[id] != nil || m.timers[id] > 0
	found, err := m.dispatcher.Cancel(m.t.Context(), id)
	if m.withdraw("cancel", id, err) {
		m.expect("find", there, found)
	}
}

func (m *model) passDay() {
	m.advance(day)
	released, err := m.store.ReleaseTimers(m.t.Context())
	require.NoError(m.t, err)
	due := false
	for _, id := range slices.Sorted(maps.Keys(m.timers)) {
		if m.timers[id]--; m.timers[id] == 0 {
			intent, err := m.store.Get(m.t.Context(), id)
			require.NoError(m.t, err)
			m.intents[id], due = &modelled{state: intentstore.Pending, attempts: 1, age: m.began.Sub(intent.RecordedAt)}, true
			delete(m.timers, id)
			delete(m.latest, id)
		}
	}
	m.expect("release", due, released)
}

func (m *model) claim() {
	batch := map[string]reading{}
	var due []intentstore.Intent
	for range 1 + m.random.IntN(2) {
		if r := m.pick(); batch[r.ID].ID == "" {
			batch[r.ID], due = r, append(due, r.Intent)
		}
	}
	won, err := m.store.Claim(m.t.Context(), due...)
	require.NoError(m.t, err)
	for id, r := range batch {
		i := m.intents[id]
		at := slices.IndexFunc(won, func(h intentstore.HandOver) bool { return h.ID == id })
		if m.expect("claim", i != nil && i.state != intentstore.Kept && i.moves == r.moves, at >= 0) {
			i.state, i.stamp = intentstore.HandedOver, won[at].Stamp
			i.attempts++
			m.move(i)
		}
	}
}

func (m *model) takeOver() {
	h := m.pick().HandOver()
	taken, err := m.store.TakeOver(m.t.Context(), h)
	require.NoError(m.t, err)
	if i := m.holder(h, intentstore.Pending, intentstore.HandedOver); m.expect("take over", i != nil, taken) {
		i.state = intentstore.Running
		m.move(i)
	}
}

func (m *model) renew() {
	h := m.pick().HandOver()
	renewed, err := m.store.TryRenew(m.t.Context(), h)
	require.NoError(m.t, err)
	if i := m.holder(h, open...); m.expect("renew", i != nil, renewed) {
		m.move(i)
	}
}

// end runs an operation that ends a hand-over, and returns the intent if it should have taken effect.
func (m *model) end(op string, call func(intentstore.HandOver) error, states ...intentstore.State) *modelled {
	h := m.pick().HandOver()
	i := m.holder(h, append(states, open...)...)
	if m.expect(op, i != nil, m.accepted(call(h), intentstore.ErrStale)) {
		i.state = intentstore.Retrying
	}
	return i
}

func (m *model) fail() {
	cause := fmt.Errorf("failure %d", m.random.Int())
	if i := m.end("fail", func(h intentstore.HandOver) error { return m.store.RecordFailure(m.t.Context(), h, cause) }); i != nil {
		i.failure = cause.Error()
	}
}

func (m *model) conflict() {
	cause := fmt.Errorf("conflict %d", m.random.Int())
	if i := m.end("conflict", func(h intentstore.HandOver) error { return m.store.RecordConflict(m.t.Context(), h, cause) }); i != nil {
		i.failure, i.conflicts, i.attempts = cause.Error(), i.conflicts+1, max(i.attempts-1, 0)
	}
}

func (m *model) giveBack() {
	if i := m.end("give back", func(h intentstore.HandOver) error { return m.store.ReturnAttempt(m.t.Context(), h) }); i != nil {
		i.attempts = max(i.attempts-1, 0)
	}
}

func (m *model) keep() {
	if i := m.end("keep", func(h intentstore.HandOver) error { return m.store.Keep(m.t.Context(), h) }, intentstore.Retrying); i != nil {
		i.state = intentstore.Kept
	}
}

func (m *model) complete() {
	var id string
	if m.end("complete", func(h intentstore.HandOver) error { id = h.ID; return m.store.Complete(m.t.Context(), h) }) != nil {
		delete(m.intents, id)
	}
}

func (m *model) isKept(id string) bool {
	return m.intents[id] != nil && m.intents[id].state == intentstore.Kept
}

func (m *model) giveAgain() {
	id := m.id()
	if m.expect("return", m.isKept(id), m.accepted(m.store.Return(m.t.Context(), id), intentstore.ErrNotFound)) {
		returned, err := m.store.Get(m.t.Context(), id)
		require.NoError(m.t, err)
		i := m.intents[id]
		require.True(m.t, returned.ClaimedAt.After(i.stamp), "a return outdates every earlier hand-over")
		i.state, i.attempts, i.conflicts, i.stamp = intentstore.Retrying, 0, 0, returned.ClaimedAt
		m.move(i)
	}
}

func (m *model) discard() {
	id := m.id()
	if m.expect("discard", m.isKept(id), m.accepted(m.store.Discard(m.t.Context(), id), intentstore.ErrNotFound)) {
		delete(m.intents, id)
	}
}

// compare checks every intent and the due list against the model.
func (m *model) compare() {
	t := m.t
	order := slices.SortedFunc(maps.Keys(m.intents), func(a, b string) int {
		return cmp.Or(cmp.Compare(m.intents[b].age, m.intents[a].age), cmp.Compare(a, b))
	})
	var timers map[string]int
	require.NoError(t, m.pool.QueryRow(t.Context(), `
		select coalesce(jsonb_object_agg(id, ceil(date_part('epoch', due_at - now()) / 86400)), '{}') from pgmill.intent_timers`).Scan(&timers))
	require.Equal(t, m.timers, timers)
	stored, err := m.store.List(t.Context(), intentstore.Filter{})
	require.NoError(t, err)
	require.Equal(t, order, idsOf(stored))
	for _, got := range stored {
		want := m.intents[got.ID]
		require.Equal(t, []any{want.state, want.attempts, want.conflicts, want.failure}, []any{got.State, got.Attempts, got.Conflicts, got.LastFailure})
		require.True(t, want.stamp.Equal(got.ClaimedAt))
		require.Equal(t, want.state == intentstore.Kept, !got.KeptAt.IsZero())
		if before, read := m.latest[got.ID]; read && before.moves == want.moves {
			require.True(t, got.HandedOverAt.Equal(before.HandedOverAt))
		} else if read {
			require.GreaterOrEqual(t, got.HandedOverAt.Sub(before.HandedOverAt), time.Millisecond)
		} else {
			require.Zero(t, got.HandedOverAt)
		}
		m.latest[got.ID] = reading{got, want.moves}
		m.readings = append(m.readings, m.latest[got.ID])
	}

	wantDue := slices.DeleteFunc(order, func(id string) bool { return m.isKept(id) || m.intents[id].age <= 0 || m.intents[id].moves > 0 })
	due, err := m.store.Due(t.Context(), time.Hour, 2)
	require.NoError(t, err)
	require.ElementsMatch(t, wantDue[:min(len(wantDue), 2)], idsOf(due))
}

func idsOf(intents []intentstore.Intent) (ids []string) {
	for _, i := range intents {
		ids = append(ids, i.ID)
	}
	return ids
}
