package rabbitmq

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strconv"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// channel is an AMQP channel in confirm mode, for one user at a time.
type channel struct {
	*amqp.Channel
	link   *link
	closed chan *amqp.Error
	// returned gives the messages that came back since it was last read.
	returned chan []amqp.Return
	// last holds those that were unread when returned was closed.
	last []amqp.Return
}

func (l *link) channel() (*channel, error) {
	raw, err := l.conn.Channel()
	if err != nil {
		return nil, err
	}
	if err := raw.Confirm(false); err != nil {
		return nil, err
	}
	ch := &channel{Channel: raw, link: l, closed: raw.NotifyClose(make(chan *amqp.Error, 1)), returned: make(chan []amqp.Return)}
	// The library drops a return that nobody takes, so somebody always must.
	// The broker returns a message before it confirms it, and returns is
	// unbuffered: whoever has seen the confirm will find the return collected.
	returns := raw.NotifyReturn(make(chan amqp.Return))
	l.collectors.Go(func() {
		defer close(ch.returned)
		for {
			select {
			case r, open := <-returns:
				if !open {
					return
				}
				ch.last = append(ch.last, r)
			case ch.returned <- ch.last:
				ch.last = nil
			}
		}
	})
	return ch, nil
}

// once runs declare unless it has succeeded on this connection.
func (ch *channel) once(what string, declare func() error) error {
	if _, done := ch.link.declared.Load(what); done {
		return nil
	}
	if err := declare(); err != nil {
		return fmt.Errorf("declare %s: %w", what, err)
	}
	ch.link.declared.Store(what, true)
	return nil
}

// parcel is a message on its way to an exchange.
type parcel struct {
	amqp.Publishing
	exchange, topic string
	// result is nil once a queue has taken the message, and errUnsent at first.
	result error
}

var (
	errUnsent   = errors.New("not confirmed by the broker")
	errUnrouted = errors.New("no queue is bound to the topic")
	errNacked   = errors.New("the broker refused a message; a queue may be at its length limit, or its node be down")
)

func (p *parcel) is(r *amqp.Return) bool {
	const id = wamqp.DefaultMessageUUIDHeaderKey
	return p.exchange == r.Exchange && text(p.Headers[id]) == text(r.Headers[id]) && bytes.Equal(p.Body, r.Body)
}

// send publishes parcels in order, and only then waits for their confirms. It
// fails if the channel does, and leaves the unconfirmed ones unsent.
func (ch *channel) send(parcels []*parcel) error {
	var confirms []*amqp.DeferredConfirmation
	err := ch.link.socket.corked(func() error {
		for _, p := range parcels {
			confirm, err := ch.PublishWithDeferredConfirm(p.exchange, p.topic, true, false, p.Publishing)
			if err != nil {
				return err
			}
			confirms = append(confirms, confirm)
		}
		return nil
	})
	if err != nil && !ch.IsClosed() {
		ch.link.abort() // Or the confirms of what was never flushed would be awaited.
	}
	for i, confirm := range confirms {
		switch {
		case confirm.Wait():
			parcels[i].result = nil
		case ch.IsClosed():
			err = amqp.ErrClosed
		default:
			parcels[i].result = errNacked
		}
	}
	returned, open := <-ch.returned
	if !open {
		returned = ch.last
	}
	for _, p := range parcels {
		if len(returned) > 0 && p.is(&returned[0]) {
			p.result, returned = errUnrouted, returned[1:]
		}
	}
	if err != nil {
		err = ch.cause(err)
		blameOversized(parcels, err)
	}
	return err
}

// sizeLimit finds the broker's limit, which it states only when it closes a channel over it.
var sizeLimit = regexp.MustCompile(`message size \d+ is larger than (?:configured )?max size (\d+)`)

func blameOversized(parcels []*parcel, err error) {
	match := sizeLimit.FindStringSubmatch(err.Error())
	if match == nil {
		return
	}
	limit, _ := strconv.Atoi(match[1])
	for _, p := range parcels {
		if len(p.Body) > limit {
			p.result = failure.Permanent(fmt.Errorf("%w: %.64q has %d bytes of payload, and the broker's max_message_size is %d",
				wire.ErrTooLarge, p.MessageId, len(p.Body), limit))
		}
	}
}

// cause returns why the channel was closed, or err if it is open.
func (ch *channel) cause(err error) error {
	if !ch.IsClosed() {
		return err
	}
	if reason := <-ch.closed; reason != nil {
		return reason
	}
	return amqp.ErrClosed
}

func replyCode(err error) int {
	if reply, ok := errors.AsType[*amqp.Error](err); ok {
		return reply.Code
	}
	return 0
}

// isRefusal reports whether the broker is well and said no.
func isRefusal(err error) bool {
	code := replyCode(err)
	return code == amqp.PreconditionFailed || code == amqp.AccessRefused || code == amqp.ContentTooLarge
}

// classify marks err as an outage unless it is a refusal.
func classify(err error) error {
	if isRefusal(err) || errors.Is(err, failure.ErrConfig) {
		return err
	}
	return failure.Outage(err)
}
