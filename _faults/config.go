package faults

import (
	"cmp"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/pgmill/pgmill/transport"
)

// A serviceName is one of the run's services. They differ only in their transport.
type serviceName string

const (
	onLocal  serviceName = "local"
	onQueue  serviceName = "queue"
	onTopics serviceName = "topics"
	onAMQP   serviceName = "amqp"
	onQuorum serviceName = "quorum"
	onSQL    serviceName = "sql"
)

var (
	allServices = []serviceName{onLocal, onQueue, onTopics, onAMQP, onQuorum, onSQL}
	transports  = map[serviceName]string{
		onLocal: transport.Local, onQueue: transport.PGMQQueue, onTopics: transport.PGMQTopics,
		onAMQP: transport.AMQP, onQuorum: transport.AMQP, onSQL: transport.SQL,
	}
)

func (s serviceName) usesBroker() bool { return transports[s] == transport.AMQP }

func (s serviceName) queueTable() string {
	if s == onQueue || s == onTopics {
		return "pgmq.q_" + string(s)
	}
	return "pgmill.queue"
}

func (s serviceName) noteTopic() string { return string(s) + ".note" }

// A stream is those keys of a service that carry one kind of work.
type stream string

const (
	entries  stream = "entries" // Events for a batch handler.
	mixed    stream = "mixed"   // Those at even versions, and notes for a plain handler at odd ones.
	commands stream = "commands"
	timers   stream = "timers"
)

const (
	replicas   = 3
	retryDelay = 100 * time.Millisecond
	tickEvery  = 2 * time.Second

	// patience bounds every wait, and so how long work may stand still.
	patience  = 2 * time.Minute
	pollEvery = 100 * time.Millisecond
)

// Config describes a run.
type Config struct {
	// Seed fixes the schedule of faults. Timing is up to the machine.
	Seed uint64
	// Messages is the least number to commit, and Faults the number to inject.
	// Both are spread evenly over the Rounds.
	Messages, Faults, Rounds int
	// Rate is the most messages to publish in a second. A higher one brings more
	// keys and larger transactions.
	Rate int
	// Lease is that of messages, outbox rows and commands, and the unit of most
	// other times. The default is 2 s. A busy machine needs more.
	Lease time.Duration
	// LongFault, if set, is the length of one crash, one silence, one pause and
	// one old snapshot. The others last a little longer than a lease.
	LongFault time.Duration
	// Progress gets a line for each fault and each round, and Logs the replicas' logs.
	// Each must be safe for concurrent use.
	Progress, Logs io.Writer

	// The rest lets tests break a promise from outside, and aim at the break.
	sabotage string // SQL to run once the tables exist.
	services []serviceName
	deck     []*kind
	verdict  time.Duration // How long it takes to call a key stalled or a message lost.
}

func (c Config) withDefaults() (Config, error) {
	if c.Rounds < 1 || c.Messages < c.Rounds || c.Rate < 1 || c.Faults < 0 || c.Lease < 0 || c.LongFault < 0 {
		return c, errors.New("faults: a run needs a round, a message for each round, a rate, and nothing negative")
	}
	if c.LongFault > patience/2 {
		return c, errors.New("faults: a long fault may last a minute at most")
	}
	if c.services == nil {
		c.services = allServices
	}
	if c.deck == nil {
		c.deck = fullDeck
	}
	c.Lease, c.verdict = cmp.Or(c.Lease, 2*time.Second), cmp.Or(c.verdict, patience)
	return c, nil
}

func (c Config) usesBroker() bool { return slices.ContainsFunc(c.services, serviceName.usesBroker) }
