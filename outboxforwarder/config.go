package outboxforwarder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/wire"
)

// Destination is somewhere that the outbox's messages go.
type Destination struct {
	// Name is what its progress is stored under: up to 40 letters, digits, _, .
	// and -. The default is "default".
	Name string
	// Publisher is called concurrently, with batches in which each key is in
	// order. The forwarder never closes it.
	Publisher message.Publisher
	// Filter chooses the messages that go there. The default is all.
	Filter func(topic string, msg *message.Message) bool
	// BestEffort offers each message without retries, and drops it if the
	// destination fails or falls behind. Such a destination never holds a row.
	// It suits live screens.
	BestEffort bool
}

// Func makes a function a [Destination]'s Publisher.
type Func func(ctx context.Context, topic string, msg *message.Message) error

// Publish calls the function for each message, and stops at the first error.
func (f Func) Publish(topic string, msgs ...*message.Message) error {
	for _, msg := range msgs {
		if err := f(msg.Context(), topic, msg); err != nil {
			return err
		}
	}
	return nil
}

// Close does nothing.
func (Func) Close() error { return nil }

// Config configures a [Forwarder]. A zero field means its default.
type Config struct {
	// Schema holds the outbox. The default is "pgmill".
	Schema string
	// Service limits the forwarder to the rows of that service's publishers, and
	// to those that have no service. Without one it forwards every row.
	Service string
	// Destinations needs at least one that is not BestEffort. Those are recorded
	// in the database, and from then on rows wait for them, whichever forwarders run.
	Destinations []Destination
	// Retired names destinations that are gone for good. Each is removed from the
	// record once no forwarder has had it for four leases, which frees its rows.
	Retired []string

	// KeyHeader names the header whose messages stay in order. The default is
	// "aggregateId".
	KeyHeader string
	// Concurrency is how many calls each destination gets at once. The default is 4.
	Concurrency int
	// BatchSize is the most messages in one call. The default is 1,000. A slow
	// destination gets smaller batches, of about half a second.
	BatchSize int
	// PrefetchBytes bounds the rows held in memory for each destination. The
	// default is 32 MiB.
	PrefetchBytes int
	// Lease is how long a dead forwarder's rows wait for another. The default is
	// 15 s, and the least 100 ms.
	Lease time.Duration
	// PublishTimeout bounds one call to a destination. The default is 30 s.
	PublishTimeout time.Duration

	// MaxAttempts is the number of failures after which a message is shown as
	// parked. It is still tried, unless the failure is permanent. The default is 10.
	MaxAttempts int
	// RetryDelay is the wait after the first failure. It doubles each time up to
	// MaxRetryDelay, give or take a fifth. The defaults are 750 ms and 45 s.
	RetryDelay, MaxRetryDelay time.Duration

	// Retention keeps delivered rows for this long, so that [Admin.Resend] can
	// send them again. By default they are deleted at once.
	Retention time.Duration
	// CloseTimeout is how long calls in progress get to finish on Close. The
	// default is 10 s.
	CloseTimeout time.Duration
}

// Names are written into SQL, as keys of the progress column.
var (
	validName    = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,40}$`)
	validService = regexp.MustCompile(`^[A-Za-z0-9_.-]{0,63}$`)
)

func checkService(name string) error {
	if !validService.MatchString(name) {
		return failure.Config("Service", "%.80q must be up to 63 letters, digits, _, . or -", name)
	}
	return nil
}

// policy returns the retry policy, with its defaults.
func (c *Config) policy() (retry.Policy, error) {
	p := retry.Policy{Attempts: c.MaxAttempts, Delay: c.RetryDelay, MaxDelay: cmp.Or(c.MaxRetryDelay, max(longestWait, c.RetryDelay))}
	err := p.Fill("MaxAttempts", "RetryDelay", "MaxRetryDelay")
	return p, err
}

func (c *Config) prepare() error {
	c.KeyHeader = cmp.Or(c.KeyHeader, wire.AggregateID)
	_, badPolicy := c.policy()
	err := errors.Join(
		badPolicy, checkService(c.Service),
		failure.Default("Concurrency", &c.Concurrency, 4),
		failure.Default("BatchSize", &c.BatchSize, 1000),
		failure.Default("PrefetchBytes", &c.PrefetchBytes, 32<<20),
		failure.Default("Lease", &c.Lease, 15*time.Second),
		failure.Default("PublishTimeout", &c.PublishTimeout, 30*time.Second),
		failure.Default("Retention", &c.Retention, 0),
		failure.Default("CloseTimeout", &c.CloseTimeout, 10*time.Second),
	)
	if err = cmp.Or(err, feed.Check(c.Concurrency, c.Lease, c.KeyHeader)); err != nil {
		return err
	}
	if !slices.ContainsFunc(c.Destinations, func(d Destination) bool { return !d.BestEffort }) {
		return failure.Config("Destinations", "needs one that is not BestEffort")
	}
	for _, name := range c.Retired {
		if !validName.MatchString(name) {
			return failure.Config("Retired", "%.80q is not the name of a destination", name)
		}
	}
	c.Destinations, c.Retired = slices.Clone(c.Destinations), slices.Clone(c.Retired)
	for i := range c.Destinations {
		d, field := &c.Destinations[i], fmt.Sprintf("Destinations[%d]", i)
		switch d.Name = cmp.Or(d.Name, "default"); {
		case d.Publisher == nil:
			return failure.Config(field+".Publisher", "is nil")
		case !validName.MatchString(d.Name):
			return failure.Config(field+".Name", "%.80q must be up to 40 letters, digits, _, . or -", d.Name)
		case slices.ContainsFunc(c.Destinations[:i], func(earlier Destination) bool { return earlier.Name == d.Name }):
			return failure.Config(field+".Name", "%q is taken; each destination needs its own", d.Name)
		case !d.BestEffort && slices.Contains(c.Retired, d.Name):
			return failure.Config("Retired", "%q is also in Destinations", d.Name)
		}
	}
	return nil
}
