package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

type row struct {
	name string
	run  func(b *bench, name string) error
}

// side is one party to a comparison. A slow one gets fewer messages, so that a
// row ends within a minute.
type side struct {
	name     string
	messages int
	play     func(*trial)
	// target is the ratio to reach against this peer, or zero for none.
	target float64
}

func pgmillOn(messages int, play func(*trial)) side { return side{"pgmill", messages, play, 0} }

var rows = []row{
	{"e2e", againstStock(transport.PGMQQueue, oneByOne, 15_000, 3500, 4.5)},
	{"e2e-batch", againstStock(transport.PGMQQueue, batched, 20_000, 3500, 7)},
	{"e2e-4k", shaped(func(s *shape) { s.body = 4 << 10 }, againstStock(transport.PGMQQueue, oneByOne, 6000, 2500, 3))},
	{"e2e-64k", shaped(func(s *shape) { s.body = 64 << 10 }, againstStock(transport.PGMQQueue, oneByOne, 1000, 600, 2))},
	{"e2e-far", shaped(func(s *shape) { s.delay = time.Millisecond }, againstStock(transport.PGMQQueue, oneByOne, 6000, 2500, 3))},
	{"e2e-amqp", againstStock(transport.AMQP, oneByOne, 12_000, 3500, 3.5)},
	{"e2e-sql", againstStock(transport.SQL, oneByOne, 15_000, 3500, 4.5)},
	{"e2e-local", againstStock(transport.Local, oneByOne, 15_000, 3500, 4.5)},
	{"replicas", replicas},
	{"forward-pgmq", compare(pgmillOn(100_000, forwardToPgmq), side{"stock", 10_000, stockForwardToPgmq, 20})},
	{"forward-amqp", compare(pgmillOn(80_000, forwardToAMQP), side{"stock", 8000, stockForwardToAMQP, 12})},
	{"drain", compare(pgmillOn(70_000, drain(1)),
		side{"watermill-sql", 15_000, sqlDrain, 2.5}, side{"river", 15_000, riverDrain, 2.5},
		side{"pgmq-loop", 2000, pgmqLoop, 20})},
	{"drain-delete", compare(pgmillOn(70_000, drainAndDelete), side{"watermill-sql-best", 70_000, sqlQueueDrain, 1.2})},
	{"ordered", compare(pgmillOn(60_000, drain(4)), side{"pgmq-fifo", 60_000, pgmqFIFO, 5})},
	{"slow-handler", compare(pgmillOn(80_000, slowHandler), side{"ideal", 80_000, idealSleepers, 0.85})},
	{"inbox", compare(pgmillOn(30_000, inbox(false)), side{"textbook", 15_000, textbookInbox, 3})},
	{"inbox-batch", compare(pgmillOn(50_000, inboxBatch), side{"watermill-sql", 20_000, sqlBatchInbox, 6})},
	{"inbox-grouped", compare(pgmillOn(60_000, inbox(true)), side{"watermill-sql", 25_000, sqlBatchInbox, 2.5})},
	{"publish-many", compare(pgmillOn(120_000, publish(64, 1)), side{"watermill-sql", 60_000, sqlPublish(64, 1), 2})},
	{"publish-one", compare(pgmillOn(15_000, publish(1, 1)), side{"watermill-sql", 15_000, sqlPublish(1, 1), 1})},
	{"publish-batch", compare(pgmillOn(150_000, publish(1, 100)), side{"pgmq-send-batch", 150_000, pgmqSendBatch, 1})},
	{"outbox-write", compare(pgmillOn(30_000, outboxWrite), side{"bare", 30_000, bareWrite, 1})},
	{"latency", latency},
	{"intents", compare(pgmillOn(10_000, intents), side{"river", 4000, riverIntents(true), 4}, side{"river-at-least-once", 6000, riverIntents(false), 2})},
	{"timers", compare(pgmillOn(6000, intentsBesideTimers), side{"plain", 6000, intents, 0.9})},
	{"stress", stress},
	{"idle", idle},
	{"idle-queues", idleQueues},
	{"forward-large", forwardLarge},
	{"lateness", lateness},
	{"width", width},
	{"soak", soak},
}

// onRequest lists the rows that take too long to run by default.
var onRequest = []string{"width", "soak"}

func againstStock(name string, handler func(*service.Service, *tally), ours, theirs int, target float64) func(*bench, string) error {
	return compare(pgmillOn(ours, endToEnd(name, handler)), side{"stock", theirs, stockEndToEnd, target})
}

// shaped runs a row with other messages, or on another network.
func shaped(change func(*shape), run func(*bench, string) error) func(*bench, string) error {
	return func(b *bench, name string) error {
		defer func(usual shape) { b.shape = usual }(b.shape)
		change(&b.shape)
		return run(b, name)
	}
}

// wants reports whether the -peers flag includes one.
func (b *bench) wants(peer string) bool {
	return b.peers == "" || slices.Contains(strings.Split(b.peers, ","), peer)
}

// compare prints pgmill's rate over each peer's.
func compare(ours side, peers ...side) func(*bench, string) error {
	return func(b *bench, name string) error {
		sides, rates, err := b.medians(ours, peers)
		for i, peer := range sides[1:] {
			report(name, peer, rates[0]/rates[i+1], fmt.Sprintf("pgmill=%.0f/s peer=%.0f/s", rates[0], rates[i+1]))
		}
		if len(sides) == 1 && err == nil {
			fmt.Printf("%s pgmill=%.0f/s\n", name, rates[0])
		}
		return err
	}
}

// stress prints the rate under each hardship over the plain rate.
func stress(b *bench, name string) error {
	const n = 20_000
	sides, rates, err := b.medians(pgmillOn(n, drain(1)), []side{
		{"snapshot", n, drainUnderSnapshot, 0.7}, {"delayed", n, drainPastDelayed, 0.7},
		{"blocked-key", n, drainPastBlockedKey, 0.7}, {"backlog", 10 * n, drainLarge, 0.7},
	})
	for i, hardship := range sides[1:] {
		report(name, hardship, rates[i+1]/rates[0], fmt.Sprintf("stressed=%.0f/s plain=%.0f/s", rates[i+1], rates[0]))
	}
	return err
}

// latency prints the peer's median delay over pgmill's.
func latency(b *bench, name string) error {
	const n = 40
	direct, viaOutbox := pgmillOn(n, pickup(false)), side{"long-poll-via-outbox", n, pickup(true), 10}
	peer := side{"long-poll", n, longPollPickup, 10}
	b.peers = ""
	_, seconds, err := b.medians(direct, []side{viaOutbox, peer})
	if err != nil {
		return err
	}
	for i, s := range []side{peer, viaOutbox} {
		report(name, s, seconds[2]/seconds[i], fmt.Sprintf("pgmill=%v peer=%v", duration(seconds[i]), duration(seconds[2])))
	}
	return nil
}

func duration(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second)).Round(10 * time.Microsecond)
}

func report(name string, peer side, ratio float64, detail string) {
	verdict := ""
	if peer.target > 0 {
		if verdict = fmt.Sprintf(" target=%g met", peer.target); ratio < peer.target {
			verdict = fmt.Sprintf(" target=%g short", peer.target)
		}
	}
	fmt.Printf("%s %s ratio=%.2f %s%s\n", name, peer.name, ratio, detail, verdict)
}

// medians plays the sides in turn, round after round. After an error it returns
// only the first side.
func (b *bench) medians(ours side, peers []side) (sides []side, medians []float64, err error) {
	sides = []side{ours}
	for _, peer := range peers {
		if b.wants(peer.name) {
			sides = append(sides, peer)
		}
	}
	results := make([][]float64, len(sides))
	for range b.rounds {
		for i, s := range sides {
			result, err := b.play(s, b.shape)
			if err != nil {
				return sides[:1], nil, fmt.Errorf("%s: %w", s.name, err)
			}
			results[i] = append(results[i], result)
		}
	}
	for _, r := range results {
		medians = append(medians, quantile(r, 0.5))
	}
	return sides, medians, nil
}

func quantile(values []float64, q float64) float64 {
	slices.Sort(values)
	return values[int(q*float64(len(values)))]
}
