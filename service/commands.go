package service

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
)

// HandleOption sets how a command is run. What none sets comes from Config.Intents.
type HandleOption func(*policy) error

type policy = intentstore.Policy

// Attempts is the number of failures at which the command is kept for an operator.
func Attempts(n int) HandleOption {
	return func(p *policy) error { return setPositive("Attempts", &p.MaxAttempts, n) }
}

// Backoff is the wait after a first failure, which doubles each time up to longest.
func Backoff(first, longest time.Duration) HandleOption {
	return func(p *policy) error {
		return errors.Join(setPositive("Backoff", &p.RetryDelay, first), setPositive("Backoff", &p.MaxRetryDelay, longest))
	}
}

// Timeout ends the handler's context after d, which counts as a failure.
func Timeout(d time.Duration) HandleOption {
	return func(p *policy) error { return setPositive("Timeout", &p.Timeout, d) }
}

// Concurrency is how many of the command run at once, on all replicas together.
func Concurrency(n int) HandleOption {
	return func(p *policy) error { return setPositive("Concurrency", &p.Concurrency, n) }
}

// Rate starts at most n of the command in any period, on all replicas together.
func Rate(n int, period time.Duration) HandleOption {
	return func(p *policy) error {
		return errors.Join(setPositive("Rate", &p.Rate, n), setPositive("Rate", &p.Per, period))
	}
}

// Heavy is for a command that runs long. It gets a connection beside the pool,
// and is outside the order of its key, so nothing waits for it.
func Heavy() HandleOption {
	return func(p *policy) error {
		p.Heavy = true
		return nil
	}
}

func setPositive[N ~int | ~int64](option string, field *N, value N) error {
	if *field = value; value <= 0 {
		return failure.Config(option, "%v must be above zero", value)
	}
	return nil
}

// Handle runs the command T. The handler's transaction, which pgmill.Tx returns,
// also completes the command, so what it writes, publishes and sends happens once.
func Handle[T any](s *Service, handle func(ctx context.Context, command *T) error, opts ...HandleOption) {
	s.register(fmt.Sprintf("Handle(%T)", *new(T)), func(r *registry) error {
		h, err := newHandler(s, command, single(handle))
		if err != nil {
			return err
		}
		if _, taken := r.commands[h.topic]; taken {
			return failure.Config(h.topic, "it has a handler already, and a command runs once")
		}
		p := s.config.Intents.Policies[h.topic]
		for _, apply := range opts {
			if apply == nil {
				return failure.Config("HandleOption", "it is nil")
			}
			err = errors.Join(err, apply(&p))
		}
		if err = cmp.Or(err, p.Validate()); err != nil {
			return err
		}
		if r.commands == nil {
			r.commands = map[string]policy{}
		}
		h.name = ownPrefix + "command." + h.topic
		r.handlers, r.commands[h.topic] = append(r.handlers, h), p
		return nil
	})
}

// HandleCall is [Handle] for a command with a result, which [Call] and [Await]
// return. The result is stored as JSON, and commits with the handler's writes.
func HandleCall[T, Result any](s *Service, handle func(ctx context.Context, command *T) (Result, error), opts ...HandleOption) {
	if handle == nil {
		Handle[T](s, nil)
		return
	}
	Handle(s, func(ctx context.Context, command *T) error {
		result, err := handle(ctx, command)
		if err != nil {
			return err
		}
		encoded, err := json.Marshal(result)
		if err != nil {
			return failure.Permanent(fmt.Errorf("encode the result: %w", err))
		}
		return intentstore.SetResult(ctx, encoded)
	}, opts...)
}

// Schedule runs a command at each time that spec names, once among all replicas.
// spec is a cron expression in UTC, such as "0 3 * * *", one with a time zone,
// such as "CRON_TZ=Europe/Paris 0 3 * * *", or an interval, such as "@every 90s".
// In the handler, intentstore.Occurrence returns the time that a run stands for.
func (s *Service) Schedule(name, spec string, command any) {
	s.register(fmt.Sprintf("Schedule(%.80q)", name), func(r *registry) error {
		msg, err := s.contracts.Marshal(command)
		if err != nil {
			return asMistake(err)
		}
		if slices.ContainsFunc(r.schedules, func(other intentstore.Schedule) bool { return other.Name == s.own(name) }) {
			return failure.Config("name", "another schedule has it; give each its own")
		}
		schedule := intentstore.Schedule{Name: s.own(name), Spec: spec, Topic: s.contracts.Name(command), Message: msg}
		r.schedules = append(r.schedules, schedule)
		return schedule.Validate()
	})
}

// address keeps a command that this service handles from others that handle it too.
func (s *Service) address(topic string, msg *message.Message) {
	s.mu.Lock()
	_, handled := s.registry.commands[topic]
	s.mu.Unlock()
	// A handler that copies its command's metadata must not pass this on.
	delete(msg.Metadata, intents.ServiceHeader)
	if handled && s.config.Intents.Service != "" {
		msg.Metadata[intents.ServiceHeader] = s.config.Intents.Service
	}
}

// own keeps an id or a schedule's name apart from those of other services.
func (s *Service) own(name string) string {
	if s.config.Service == "" || name == "" {
		return name
	}
	return s.config.Service + "/" + name
}
