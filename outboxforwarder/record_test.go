package outboxforwarder_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

func (o *outbox) rows() int { return o.count(`select count(*) from pgmill.outbox`) }

func (o *outbox) empties() {
	o.t.Helper()
	testenv.Eventually(o.t, "the outbox to empty", func() bool { return o.rows() == 0 })
}

// standing describes each recorded destination.
func (o *outbox) standing() (lines []string) {
	list, err := o.admin.Destinations(o.t.Context())
	require.NoError(o.t, err)
	for _, d := range list {
		lines = append(lines, fmt.Sprintf("%s/%s served=%t waiting=%d", d.Service, d.Name, d.Served, d.Waiting))
	}
	return lines
}

func (o *outbox) comesToStand(lines ...string) {
	o.t.Helper()
	testenv.Eventually(o.t, fmt.Sprint(lines), func() bool { return slices.Equal(lines, o.standing()) })
}

func TestAForwarderThatListsFewerDestinationsDeletesNothingThatAnotherNeeds(t *testing.T) {
	o := newOutbox(t)
	a, b, msgs := &broker{}, &broker{}, series(400, 7)
	o.run(to(a))
	newer := o.run(to(a, destination{Name: "b", Publisher: b}))
	o.write(msgs[:200]...)
	o.empties()

	require.NoError(t, newer.Close())
	o.write(msgs[200:]...)
	o.comesToStand("/b served=false waiting=200", "/default served=true waiting=0")
	o.run(to(a, destination{Name: "b", Publisher: b}))
	o.empties()
	assert.Equal(t, byKey(msgs), byKey(a.messages()))
	assert.Equal(t, byKey(msgs), byKey(b.messages()))
}

func TestRemovingADestinationFreesItsRowsExceptParkedOnes(t *testing.T) {
	o := newOutbox(t)
	kept := &broker{}
	o.write(keyed("a", "a1"), keyed("a", "a2"), keyed("a", "a3"))
	f := o.run(to(kept, destination{Name: "old", Publisher: &broker{refuse: refusing(pgmill.Permanent(errRefused), "a1")}}))
	kept.await(t, 3)
	o.settles(2, 1)
	require.ErrorIs(t, o.admin.RemoveDestination(t.Context(), "", "old"), outboxforwarder.ErrDestinationServed)
	require.ErrorIs(t, o.admin.RemoveDestination(t.Context(), "", "it's\x00"), outboxforwarder.ErrUnknownDestination)
	require.NoError(t, f.Close())

	c := to(kept)
	c.Retention = time.Hour
	o.run(c)
	o.comesToStand("/default served=true waiting=0", "/old served=false waiting=3")
	require.NoError(t, o.admin.RemoveDestination(t.Context(), "", "old"))
	testenv.Eventually(t, "the rows to go", func() bool { return o.count(`select count(*) from pgmill.outbox_sent`) == 2 })
	discarded, err := o.admin.Discard(t.Context(), filter{Destination: "old"})
	require.NoError(t, err)
	assert.EqualValues(t, 1, discarded)
	o.empties()
	assert.Equal(t, []string{"a1", "a2", "a3"}, kept.ids())
}

func TestARetiredDestinationIsRemovedOnceNoForwarderHasIt(t *testing.T) {
	o := newOutbox(t)
	a, b := &broker{}, &broker{}
	older := o.run(to(a, destination{Name: "b", Publisher: b}))
	c := to(a)
	c.Retired, c.Lease = []string{"b"}, 500*time.Millisecond
	o.exec(`update pgmill.destinations set seen_at = now() - interval '1 hour'`)
	o.run(c)
	o.write(series(50, 5)...)
	o.empties()
	assert.Len(t, b.messages(), 50, "while a forwarder has it, it misses nothing")

	require.NoError(t, older.Close())
	o.comesToStand("/default served=true waiting=0")
	o.write(keyed("a", "after"))
	o.empties()
}

func TestABestEffortDestinationIsNotRecordedAndStandsForNoOther(t *testing.T) {
	o := newOutbox(t)
	a, screen := &broker{}, &broker{}
	o.forwarder(to(a, destination{Name: "b", Publisher: &broker{}}))
	o.run(to(a, destination{Name: "b", Publisher: screen, BestEffort: true}, destination{Name: "c", Publisher: screen, BestEffort: true}))
	o.write(series(10, 2)...)
	screen.await(t, 20)
	o.comesToStand("/b served=false waiting=10", "/default served=true waiting=0")
}

func TestAPausedDestinationGetsNothingUntilItIsResumed(t *testing.T) {
	o := newOutbox(t)
	paused, other := &broker{}, &broker{}
	o.exec(`insert into pgmill.pauses (kind, name) values ('destination', 'default')`)
	o.write(series(10, 2)...)
	o.run(to(paused, destination{Name: "other", Publisher: other}))
	o.comesToStand("/default served=true waiting=10", "/other served=true waiting=0")
	assert.Zero(t, paused.called())
	o.exec(`delete from pgmill.pauses`)
	o.empties()
	assert.Len(t, paused.messages(), 10)
}

// of returns the outbox with a service's publisher.
func (o *outbox) of(service string) *outbox {
	own, err := outboxforwarder.NewPublisher(o.pool, outboxforwarder.PublisherConfig{Service: service}, nil)
	require.NoError(o.t, err)
	return &outbox{o.t, o.pool, own, o.admin, o.log}
}

// at is a broker that says where it sends.
type at struct {
	*broker
	address string
}

func (p at) Address() string { return p.address }

func serviceTo(service string, p message.Publisher) config {
	c := to(p)
	c.Service = service
	return c
}

// writeInTurn deals messages to the publishers in turn, and returns each one's share.
func writeInTurn(msgs []*message.Message, writers ...*outbox) [][]*message.Message {
	shares := make([][]*message.Message, len(writers))
	for i, msg := range msgs {
		writers[i%len(writers)].write(msg)
		shares[i%len(writers)] = append(shares[i%len(writers)], msg)
	}
	return shares
}

func without(msgs, others []*message.Message) []*message.Message {
	return slices.DeleteFunc(slices.Clone(msgs), func(msg *message.Message) bool { return slices.Contains(others, msg) })
}

func TestServicesOfOneOutboxForwardTheirOwnRowsAndThoseOfNone(t *testing.T) {
	o := newOutbox(t)
	crm, mailer, audit, msgs := &broker{}, &broker{}, &broker{}, series(90, 4)
	o.run(serviceTo("crm", crm))
	late := o.forwarder(serviceTo("mailer", mailer))
	o.run(to(audit))
	shares := writeInTurn(msgs, o.of("crm"), o.of("mailer"), o)
	o.comesToStand("/default served=true waiting=0", "crm/default served=true waiting=0", "mailer/default served=false waiting=60")

	go func() { assert.NoError(t, late.Run(context.Background())) }()
	o.empties()
	assert.Equal(t, byKey(without(msgs, shares[1])), byKey(crm.messages()))
	assert.Equal(t, byKey(without(msgs, shares[0])), byKey(mailer.messages()))
	assert.Equal(t, byKey(msgs), byKey(audit.messages()), "a forwarder without a service gets every row")
}

func TestServicesThatSendToOnePlaceDeliverEachRowOnceAndInOrder(t *testing.T) {
	o := newOutbox(t)
	b, msgs := &broker{}, series(90, 4)
	o.run(serviceTo("crm", at{b, "shared"}))
	retaining := serviceTo("mailer", at{b, "shared"})
	retaining.Retention = time.Hour
	o.run(retaining)
	writeInTurn(msgs, o.of("crm"), o.of("mailer"), o)
	o.empties()
	assert.Equal(t, byKey(msgs), byKey(b.messages()))
	assert.Equal(t, 30, o.count(`select count(*) from pgmill.outbox_sent where service = 'mailer'`))
}

func TestAServiceThatMovesElsewhereStopsSharing(t *testing.T) {
	o := newOutbox(t)
	shared, own := &broker{}, &broker{}
	o.forwarder(serviceTo("mailer", at{shared, "shared"}))
	o.run(serviceTo("crm", at{shared, "shared"}))
	o.run(serviceTo("mailer", at{own, "own"}))
	writeInTurn([]*message.Message{keyed("a", "crm"), keyed("a", "mailer"), keyed("a", "none")}, o.of("crm"), o.of("mailer"), o)
	o.empties()
	assert.Equal(t, []string{"crm", "none"}, shared.ids())
	assert.Equal(t, []string{"mailer", "none"}, own.ids())
}

func TestReplicasThatKnowABrokerByDifferentAddressesDeliverEachRowOnce(t *testing.T) {
	o := newOutbox(t)
	b, msgs := &broker{}, series(20, 2)
	o.forwarder(serviceTo("crm", at{b, "node 2"}))
	o.run(serviceTo("mailer", at{b, "node 1"}))
	const slots = `select count(distinct slot) from pgmill.destinations`
	o.run(serviceTo("mailer", at{b, "node 2"}))
	assert.Equal(t, 2, o.count(slots), "the second replica left the first one's slot")
	o.of("mailer").write(msgs...)
	o.empties()
	assert.Equal(t, byKey(msgs), byKey(b.messages()))
}

func TestRowsOfAServiceWithNoForwarderWaitAndAreShown(t *testing.T) {
	o := newOutbox(t)
	o.run(serviceTo("crm", &broker{}))
	o.of("mailer").write(keyed("a", "a1"))
	o.of("crm").write(keyed("a", "a2"))
	o.comesToStand("crm/default served=true waiting=0", "mailer/ served=false waiting=1")
}

func TestRandomDeploysRollbacksAndRestartsLoseNothing(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			o, random := newOutbox(t), rand.New(rand.NewPCG(seed, 16))
			names, brokers := []string{"a", "b", "c", "d"}, map[string]*broker{}
			for _, name := range names {
				brokers[name] = &broker{}
			}
			var written []*message.Message
			since := map[string]int{} // How many rows had been written when a destination first ran.
			start := func(version []string) *outboxforwarder.Forwarder {
				c := config{BatchSize: 8}
				for _, name := range version {
					c.Destinations = append(c.Destinations, destination{Name: name, Publisher: brokers[name]})
					if _, ran := since[name]; !ran {
						since[name] = len(written)
					}
				}
				return o.run(c)
			}

			versions := [][]string{{"a"}}
			replicas := []*outboxforwarder.Forwarder{start(versions[0]), start(versions[0]), start(versions[0])}
			for _, batch := range slices.Collect(slices.Chunk(series(400, 6), 20)) {
				version := versions[random.IntN(len(versions))] // A restart or a rollback.
				if random.IntN(3) == 0 {
					random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
					version = slices.Clone(names[:1+random.IntN(2)])
					versions = append(versions, version)
				}
				i := random.IntN(len(replicas))
				require.NoError(t, replicas[i].Close())
				replicas[i] = start(version)
				o.write(batch...)
				written = append(written, batch...)
			}

			start(names)
			o.empties()
			for name, b := range brokers {
				got := b.messages()
				later := slices.DeleteFunc(got, func(msg *message.Message) bool { return slices.Contains(idsOf(written[:since[name]]), msg.UUID) })
				assert.Equal(t, byKey(written[since[name]:]), byKey(later), name)
			}
		})
	}
}
