package faults

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/admin"
)

// The faults here are confined to a replica, a topic, a table or a key. None is
// lifted before all other work has been seen to move.

// expectMoving waits until each key that meets a condition has taken a new
// message all the way to the handlers, and counts those that do not as stalled.
func (r *run) expectMoving(ctx context.Context, f fault, condition string, handlers ...string) error {
	var began time.Time
	var stalled, slowest []string
	err := await(ctx, patience, "the time", func(ctx context.Context) (bool, error) {
		return true, r.pool.QueryRow(ctx, `select now()`).Scan(&began)
	})
	if err != nil {
		return err
	}
	err = await(ctx, r.verdict, "other keys to move", func(ctx context.Context) (bool, error) {
		slowest = stalled
		err := r.pool.QueryRow(ctx, `select array(
			select concat_ws(' ', service, stream, key, h) from keys k, unnest($1::text[]) as h where (`+condition+`) and not exists (
				select from effects e where e.key = k.key and handler = h and e.version > k.version - 1000 and at > $2) order by key)`,
			handlers, began).Scan(&stalled)
		return len(stalled) == 0, err
	})
	if errors.Is(err, errGaveUp) && len(stalled) > 0 {
		r.say("%s has stalled %s", f, strings.Join(stalled, ", "))
		err = nil
	} else if took := time.Since(began); took > 10*r.Lease {
		r.say("%s has held up %s for %.0f s", f, strings.Join(slowest, ", "), took.Seconds())
	}
	r.note(func(report *Report) {
		report.stalled += len(stalled)
		report.slowest[f.kind] = max(report.slowest[f.kind], time.Since(began))
	})
	return err
}

// freeze stops a replica until the others have taken over all its work.
func (r *run) freeze(ctx context.Context, f fault) error {
	victim := r.replicas[f.victim]
	if err := errors.Join(victim.signal(syscall.SIGSTOP), r.expectMoving(ctx, f, `true`, mainHandler)); err != nil {
		return err
	}
	if !f.harsh {
		return victim.signal(syscall.SIGCONT)
	}
	victim.kill()
	return victim.start(ctx)
}

// lockTable locks a queue's table, as vacuum full does.
func (r *run) lockTable(ctx context.Context, f fault) error {
	condition := `true`
	for _, s := range r.services {
		if s.queueTable() == f.service.queueTable() {
			condition += fmt.Sprintf(` and (service <> '%s' or stream in ('commands', 'timers'))`, s)
		}
	}
	return r.holding(ctx, `lock table `+f.service.queueTable(), func() error { return r.expectMoving(ctx, f, condition, mainHandler) })
}

// refuseTopic has a service's transport refuse its notes.
func (r *run) refuseTopic(ctx context.Context, f fault) error {
	topic := f.service.noteTopic()
	if f.service.usesBroker() {
		conn, err := amqp.Dial(r.broker.URL())
		if err != nil {
			return err
		}
		defer conn.Close()
		if err := bindFullQueue(conn, topic+".all"); err != nil {
			return err
		}
	}
	return inTurn(
		func() error { return r.exec(ctx, `insert into refused values ($1) on conflict do nothing`, topic) },
		func() error {
			return r.awaitEntry(ctx, admin.Filter{Store: admin.Outbox, Topic: topic, States: []admin.State{admin.Retrying, admin.Parked}}, nil)
		},
		func() error {
			return r.expectMoving(ctx, f, fmt.Sprintf(`service <> '%s' or stream <> 'mixed'`, f.service), mainHandler)
		},
		func() error { return r.exec(ctx, `delete from refused`) },
	)
}

// bindFullQueue makes the broker refuse all that is published to an exchange, until conn is closed.
func bindFullQueue(conn *amqp.Connection, exchange string) error {
	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	full, err := channel.QueueDeclare("", false, true, true, false, amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	if err != nil {
		return err
	}
	return channel.QueueBind(full.Name, "", exchange, false, nil)
}

// plantFailure holds a key with a message that waits long for its retry. Then it
// ends that wait as an operator would, and the message uses up its attempts.
func (r *run) plantFailure(ctx context.Context, f fault) error {
	key, planted, err := r.plant(ctx, f, fails)
	if err != nil {
		return err
	}
	return inTurn(
		func() error { return r.awaitEntry(ctx, planted(admin.Retrying), nil) },
		func() error { return r.expectMoving(ctx, f, fmt.Sprint(`key <> `, key), mainHandler) },
		func() error { return r.exec(ctx, disarmSQL) },
		func() error {
			return r.awaitEntry(ctx, planted(admin.Dead, admin.Kept), func() error {
				_, err := r.admin.Apply(ctx, admin.RunNow, planted(admin.Retrying), nil)
				return err
			})
		},
	)
}

// plantKiller restarts the replicas that a message kills, until it has been set aside.
func (r *run) plantKiller(ctx context.Context, f fault) error {
	_, planted, err := r.plant(ctx, f, kills)
	if err != nil {
		return err
	}
	revive := func() error {
		return r.eachReplica(func(replica *replica) error {
			if _, err := replica.ask(ctx, orderMeasure); err == nil {
				return nil
			}
			replica.kill()
			return replica.start(ctx)
		})
	}
	return inTurn(
		func() error { return r.awaitEntry(ctx, planted(admin.Dead, admin.Kept), revive) },
		func() error { return r.exec(ctx, disarmSQL) },
		revive,
		func() error { return r.expectMoving(ctx, f, `true`, mainHandler) },
	)
}

const (
	plantSQL = `update keys set trouble = $3, trouble_at = coalesce(trouble_at, version + 1)
		where key = (select min(key) from keys where service = $1 and stream = $2) returning key, trouble_at`
	disarmSQL = `update keys set trouble = null, trouble_at = null where trouble is not null`
)

// plant puts trouble in a key's next message. It returns the key, and a way to find the message.
func (r *run) plant(ctx context.Context, f fault, t trouble) (key int, planted func(...admin.State) admin.Filter, err error) {
	var version int
	err = await(ctx, patience, "a key", func(ctx context.Context) (bool, error) {
		return true, r.pool.QueryRow(ctx, plantSQL, f.service, f.stream, t).Scan(&key, &version)
	})
	return key, func(states ...admin.State) admin.Filter {
		return admin.Filter{Search: plantedID(key, version), States: states}
	}, err
}

// awaitEntry waits until an entry matches, and calls meanwhile, if set, before each look.
func (r *run) awaitEntry(ctx context.Context, filter admin.Filter, meanwhile func() error) error {
	return await(ctx, patience, fmt.Sprint("an entry that is ", filter.States), func(ctx context.Context) (bool, error) {
		if meanwhile != nil {
			if err := meanwhile(); err != nil {
				return false, err
			}
		}
		// A count gives up when it takes long, as it does on a busy machine.
		for _, err := range r.admin.All(ctx, filter) {
			return err == nil, err
		}
		return false, nil
	})
}
