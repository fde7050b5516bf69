package intentstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Policy says how the commands of one topic run. A zero field means the runner's
// setting, or no limit.
//
// Concurrency and Rate hold across all runners of the schema, and while runners
// disagree the limits of all of them hold. A command that waits for its turn
// under them holds no worker, connection or transaction.
type Policy struct {
	// MaxAttempts, RetryDelay and MaxRetryDelay are as in [Config].
	MaxAttempts               int
	RetryDelay, MaxRetryDelay time.Duration
	// Timeout ends the context of each attempt, which then counts as a failure.
	Timeout time.Duration
	// Concurrency is how many may run at once.
	Concurrency int
	// Rate is how many attempts may start in any period of length Per, which is
	// one second by default.
	Rate int
	Per  time.Duration
	// Heavy makes all of its commands heavy, whoever dispatches them. See [MarkHeavy].
	Heavy bool
}

// Validate reports the settings that cannot work.
func (p Policy) Validate() error {
	if p.Rate == 0 && p.Per > 0 {
		return failure.Config("Rate", "it must be at least 1 for each %v", p.Per)
	}
	return errors.Join(
		new(p.retry(Config{})).Fill("MaxAttempts", "RetryDelay", "MaxRetryDelay"),
		failure.Default("Timeout", &p.Timeout, 0),
		failure.Default("Concurrency", &p.Concurrency, 0),
		failure.Default("Rate", &p.Rate, 0),
		failure.Default("Per", &p.Per, 0),
	)
}

func (p Policy) retry(c Config) retry.Policy {
	return retry.Policy{
		Attempts: cmp.Or(p.MaxAttempts, c.MaxAttempts),
		Delay:    cmp.Or(p.RetryDelay, c.RetryDelay),
		MaxDelay: cmp.Or(p.MaxRetryDelay, max(c.MaxRetryDelay, p.RetryDelay)),
	}
}

func (p Policy) period() time.Duration { return cmp.Or(p.Per, time.Second) }

func checkPolicy(topic string, p Policy) error {
	if err := errors.Join(checkName("Topic", topic), p.Validate()); err != nil {
		return fmt.Errorf("the policy of %.64q: %w", topic, err)
	}
	return nil
}

// SetPolicy sets a topic's policy, as Config.Policies does. Call it before the
// topic is subscribed to.
func (r *Runner) SetPolicy(topic string, p Policy) error {
	if err := checkPolicy(topic, p); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.policies[topic] = p
	r.unregistered.Store(true)
	return nil
}

func (r *Runner) policy(topic string) Policy {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.policies[topic]
}

func (r *Runner) isHeavy(topic string) bool {
	return r.policy(topic).Heavy || slices.Contains(r.config.HeavyTopics, topic)
}

const registerSQL = `
	insert into {{schema}}.intent_handlers (runner, service, topic, handles, max_attempts, max_running, rate, per)
	select $1::text, $8::text, topic, handles, nullif(attempts, 0), nullif(running, 0), nullif(rate, 0),
		case when rate > 0 then per * interval '1 microsecond' end
	from unnest($2::text[], $3::boolean[], $4::bigint[], $5::bigint[], $6::bigint[], $7::bigint[])
		as t (topic, handles, attempts, running, rate, per)
	on conflict (topic, runner) do update set handles = excluded.handles, max_attempts = excluded.max_attempts,
		max_running = excluded.max_running, rate = excluded.rate, per = excluded.per, seen_at = now()`

// The rows stay, for their policies count until another runner has taken over.
const unregisterSQL = `update {{schema}}.intent_handlers set seen_at = now() - ` + intents.Alive + ` where runner = $1::text`

// register records, or records again, the topics that this runner handles and its policies.
func (r *Runner) register(ctx context.Context) error {
	r.registering.Lock()
	defer r.registering.Unlock()
	r.mu.Lock()
	r.unregistered.Store(false)
	handled, policies := maps.Clone(r.received), maps.Clone(r.policies)
	for topic := range r.subscriptions {
		handled[topic] = true
	}
	r.mu.Unlock()

	topics := slices.AppendSeq(slices.Collect(maps.Keys(handled)), maps.Keys(policies))
	slices.Sort(topics)
	var handles []bool
	var attempts, running, rates, periods []int64
	topics = slices.Compact(topics)
	for _, topic := range topics {
		p := policies[topic]
		if handled[topic] {
			// Passes apply the highest bound on record, so this runner's must be among them.
			p.MaxAttempts = p.retry(r.config).Attempts
		}
		handles, attempts = append(handles, handled[topic]), append(attempts, int64(p.MaxAttempts))
		running, rates = append(running, int64(p.Concurrency)), append(rates, int64(p.Rate))
		periods = append(periods, p.period().Microseconds())
	}
	b := sidepool.NewBatch()
	r.store.requireVisible(b)
	_, err := r.store.write(briefly(ctx), b, registerSQL, r.id, topics, handles, attempts, running, rates, periods, r.config.Service)
	return err
}
