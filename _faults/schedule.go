package faults

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// A kind is a way to break things. inject makes the fault happen and lifts it,
// and returns an error unless it took place.
type kind struct {
	name   string
	holds  locks
	inject func(*run, context.Context, fault) error
}

func (k *kind) String() string { return k.name }

// locks is a set of things that only one fault at a time may have.
type locks uint8

const (
	// onKeys is for faults that watch the keys move, or that make them go back.
	onKeys locks = 1 << iota
	onPostgres
	onBroker
	onVictim
	onReplicas
)

var (
	kill      = &kind{"kill -9", onVictim, (*run).kill}
	pause     = &kind{"pause", onVictim, (*run).pause}
	terminate = &kind{"terminated backends", onVictim, (*run).terminate}
	cutCommit = &kind{"cut at COMMIT", onVictim, (*run).cutCommits}
	silence   = &kind{"silence", onVictim, (*run).silence}
	exhaust   = &kind{"exhausted pool", onVictim, (*run).exhaust}

	restart  = &kind{"broker restart", onBroker, (*run).restartBroker}
	snapshot = &kind{"old snapshot", 0, (*run).holdSnapshot}
	crash    = &kind{"Postgres crash", onPostgres, (*run).crash}
	readOnly = &kind{"read-only spell", onPostgres, (*run).readOnly}
	limit    = &kind{"connection limit", onPostgres, (*run).limitConnections}
	failover = &kind{"synchronous promotion", onPostgres, (*run).promoteSynchronous}
	lagging  = &kind{"lagging promotion", onKeys | onPostgres, (*run).promoteLagging}

	frozen  = &kind{"frozen replica", onKeys | onVictim, (*run).freeze}
	refused = &kind{"refused topic", onKeys | onBroker, (*run).refuseTopic}
	locked  = &kind{"locked table", onKeys, (*run).lockTable}
	poison  = &kind{"message that fails", onKeys, (*run).plantFailure}
	killer  = &kind{"message that kills", onKeys | onReplicas, (*run).plantKiller}

	// A handler whose only replica is kept away rightly counts as removed, so these run alone.
	deploy   = &kind{"rolling deploy", onKeys | onPostgres | onReplicas, (*run).deploy}
	rollback = &kind{"rollback", onKeys | onPostgres | onReplicas, (*run).rollBack}

	kinds = []*kind{
		kill, pause, terminate, cutCommit, silence, exhaust, restart, snapshot, crash, readOnly,
		limit, failover, lagging, frozen, refused, locked, poison, killer, deploy, rollback,
	}
	// fullDeck is dealt over and over.
	fullDeck = slices.Concat(kinds, slices.Repeat([]*kind{kill, pause, terminate, cutCommit, silence}, 3), []*kind{kill, exhaust, frozen, refused, locked})
)

type fault struct {
	kind *kind
	// at is how far into its round's messages the fault strikes, from 0 to 1.
	at float64
	// Each kind uses those of the rest that apply to it.
	victim  int
	service serviceName
	stream  stream
	length  time.Duration
	// harsh ends a process by kill -9, and a silence by a cut.
	harsh bool
}

func (f fault) String() string {
	return fmt.Sprintf("%s (replica-%d, %s %s, %.1f s, harsh=%t)", f.kind, f.victim+1, f.service, f.stream, f.length.Seconds(), f.harsh)
}

// schedule returns the faults of each round, in the order in which they strike.
func schedule(c Config) [][]fault {
	random := rand.New(rand.NewPCG(c.Seed, 0))
	long := []*kind{crash, silence, pause, snapshot}
	dealt := map[*kind]int{}
	rounds := make([][]fault, c.Rounds)
	for i := range c.Faults {
		round, k := i*c.Rounds/c.Faults, c.deck[i%len(c.deck)]
		// The first replica lives through the second half of the run, so that a leak has time to show.
		if spare := map[*kind]*kind{deploy: rollback, killer: poison}[k]; spare != nil && 2*round >= c.Rounds {
			k = spare
		}
		if _, seen := dealt[k]; !seen {
			dealt[k] = random.IntN(len(c.services))
		}
		dealt[k]++
		f := fault{
			kind: k, at: 0.05 + 0.65*random.Float64(), victim: random.IntN(replicas),
			service: c.services[dealt[k]%len(c.services)], stream: []stream{entries, mixed, commands}[random.IntN(3)],
			length: c.Lease*5/4 + time.Duration(random.Int64N(int64(c.Lease*3/4))), harsh: random.IntN(2) == 0,
		}
		if f.victim == 0 && k == kill {
			f.victim = 1 + random.IntN(replicas-1)
		}
		if f.victim == 0 && k == frozen {
			f.harsh = false
		}
		// The long ones come early, where they raise no doubt about what is flat.
		if c.LongFault > 0 && round < len(long) && long[round] == k {
			f.length, long[round] = c.LongFault, nil
		}
		rounds[round] = append(rounds[round], f)
	}
	for _, faults := range rounds {
		slices.SortFunc(faults, func(a, b fault) int { return cmp.Compare(a.at, b.at) })
	}
	return rounds
}
