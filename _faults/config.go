package faults

import (
	"errors"
	"io"
	"time"
)

// A Road is one way from a producer's transaction to an effect.
type Road string

// The roads. Each has a pgmill schema of its own.
const (
	PGMQ    Road = "pgmq"
	AMQP    Road = "amqp"
	Intents Road = "intents"
)

var roads = []Road{PGMQ, AMQP, Intents}

func (r Road) schema() string { return "road_" + string(r) }

const (
	service = "ledger"
	topic   = "ledger.entry"

	leaseTime  = 2 * time.Second
	retryDelay = 200 * time.Millisecond

	// patience bounds every wait, and so how long work may stand still.
	patience  = 2 * time.Minute
	pollEvery = 50 * time.Millisecond
)

// Config describes a run.
type Config struct {
	// Seed fixes the schedule of faults. Timing is up to the machine.
	Seed uint64
	// Messages is the least number to commit, and Faults the number to inject.
	// Both are spread evenly over the Rounds.
	Messages, Faults, Rounds int
	// Mix weighs the roads. One without a weight is left out, with its servers and nodes.
	Mix map[Road]int
	// LongFault, if set, is the length of one crash, one silence, one pause and
	// one old snapshot. The others last a little longer than a lease.
	LongFault time.Duration
	// Progress gets a line for each fault and each round, and Logs the nodes' logs.
	// Each must be safe for concurrent use.
	Progress, Logs io.Writer

	// The rest lets tests break a promise from outside, and aim at the break.
	sabotage  string // SQL to run once the tables exist.
	unordered bool
	deck      []kind
	target    role
}

func (c Config) check() error {
	weight := 0
	for _, road := range roads {
		if c.Mix[road] < 0 {
			return errors.New("faults: the weight of a road is negative")
		}
		weight += c.Mix[road]
	}
	if c.Rounds < 1 || c.Messages < c.Rounds || c.Faults < 0 || c.LongFault < 0 || weight == 0 {
		return errors.New("faults: a run needs a round, a message for each round, a road, and nothing negative")
	}
	if c.LongFault > patience/2 {
		return errors.New("faults: a long fault may last a minute at most")
	}
	return nil
}

func (c Config) uses(road Road) bool { return c.Mix[road] > 0 }
