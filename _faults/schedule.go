package faults

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

type kind string

const (
	kill      kind = "kill -9"
	pause     kind = "pause"
	crash     kind = "Postgres crash"
	terminate kind = "terminated backends"
	cutCommit kind = "cut at COMMIT"
	silence   kind = "silence"
	restart   kind = "broker restart"
	exhaust   kind = "exhausted pool"
	snapshot  kind = "old snapshot"
)

var kinds = []kind{kill, pause, crash, terminate, cutCommit, silence, restart, exhaust, snapshot}

// fullDeck is dealt over and over. It starts with one of each kind, so that a short run has all.
var fullDeck = slices.Concat(kinds, []kind{kill, pause, terminate, cutCommit, silence, exhaust, kill, pause, terminate, cutCommit, kill})

// hitsNode tells the faults that have a node for a victim from those that hit a server.
func (k kind) hitsNode() bool { return k != crash && k != restart && k != snapshot }

type fault struct {
	kind   kind
	victim nodeID
	// at is how far into its round's messages the fault strikes, from 0 to 1.
	at     float64
	length time.Duration
	// harsh makes a silence end in a cut, and a restart begin with kill -9.
	harsh bool
}

func (f fault) String() string {
	text := string(f.kind)
	if f.kind.hitsNode() {
		text += ", " + f.victim.String()
	}
	if f.harsh {
		text += ", harsh"
	}
	if f.length > 0 {
		text += fmt.Sprintf(", %.1f s", f.length.Seconds())
	}
	return text
}

// schedule returns the faults of each round, in the order in which they strike.
func schedule(c Config) [][]fault {
	random := rand.New(rand.NewPCG(c.Seed, 0))
	deck := c.deck
	if deck == nil {
		deck = slices.DeleteFunc(slices.Clone(fullDeck), func(k kind) bool { return k == restart && !c.uses(AMQP) })
	}
	long := []kind{crash, silence, pause, snapshot}
	rounds := make([][]fault, c.Rounds)
	for i := range c.Faults {
		round := i * c.Rounds / c.Faults
		f := draw(random, deck[i%len(deck)], c)
		// The long ones come early, where they raise no doubt about what is flat.
		if c.LongFault > 0 && round < len(long) && long[round] == f.kind {
			f.length, long[round] = c.LongFault, ""
		}
		rounds[round] = append(rounds[round], f)
	}
	for _, faults := range rounds {
		slices.SortFunc(faults, func(a, b fault) int { return cmp.Compare(a.at, b.at) })
	}
	return rounds
}

func draw(random *rand.Rand, k kind, c Config) fault {
	between := func(least, most time.Duration) time.Duration {
		return least + time.Duration(random.Int64N(int64(most-least)))
	}
	f := fault{kind: k, at: 0.05 + 0.8*random.Float64()}
	if k.hitsNode() {
		victims := slices.DeleteFunc(fleet(c), func(id nodeID) bool {
			return k == kill && id.veteran() || c.target != "" && id.Role != c.target
		})
		f.victim = victims[random.IntN(len(victims))]
	}
	switch k {
	case kill, crash:
		f.length = between(0, leaseTime)
	case pause, silence, exhaust:
		f.length = between(leaseTime*5/4, leaseTime*2)
	case snapshot:
		f.length = between(leaseTime*2, leaseTime*4)
	}
	f.harsh = (k == silence || k == restart) && random.IntN(2) == 0
	return f
}
