package amqproad

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
)

const (
	writeBuffer = 64 << 10
	// goodbye is how long a broker gets to agree that a connection ends.
	goodbye = 5 * time.Second
)

// socket lets a writer hold back small writes. The client library flushes after
// every message, which would cost a system call each.
type socket struct {
	net.Conn
	mu     sync.Mutex // Guards the fields below.
	buffer *bufio.Writer
	corks  int
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, err := s.buffer.Write(p)
	if err == nil && s.corks == 0 {
		err = s.buffer.Flush()
	}
	return n, err
}

// corked gathers what write sends, which must not wait for an answer.
func (s *socket) corked(write func() error) error {
	s.mu.Lock()
	s.corks++
	s.mu.Unlock()
	err := write()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corks--
	return errors.Join(err, s.buffer.Flush())
}

// link is one connection to the broker. It is never repaired, only replaced.
type link struct {
	conn   *amqp.Connection
	socket *socket
	// declared holds the names of what was declared over this connection.
	declared   sync.Map
	collectors sync.WaitGroup
}

// dial connects within ctx and the publish timeout.
func dial(ctx context.Context, config Config, name string) (*link, error) {
	ctx, cancel := context.WithTimeout(ctx, config.PublishTimeout)
	defer cancel()
	l := &link{}
	unwatch := func() bool { return true }
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName("pgmill " + name)
	conn, err := amqp.DialConfig(string(config.URL), amqp.Config{
		Properties: properties,
		Dial: func(network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			l.socket = &socket{Conn: conn, buffer: bufio.NewWriterSize(conn, writeBuffer)}
			unwatch = context.AfterFunc(ctx, l.abort)
			return l.socket, nil
		},
	})
	if !unwatch() {
		err = fmt.Errorf("the broker did not answer: %w", ctx.Err())
	}
	if err != nil {
		return nil, failure.Outage(fmt.Errorf("pgmill: connect to the broker at amqp.url: %w", err))
	}
	l.conn = conn
	return l, nil
}

// abort ends the connection at once, and with it every call that waits on it.
func (l *link) abort() { _ = l.socket.Close() }

// close ends the connection in order if the broker answers, and otherwise anyway.
func (l *link) close() {
	timer := time.AfterFunc(goodbye, l.abort)
	defer timer.Stop()
	_ = l.conn.Close()
	l.abort()
	l.collectors.Wait()
}

// channel is an AMQP channel in confirm mode, for one user at a time.
type channel struct {
	*amqp.Channel
	link   *link
	closed chan *amqp.Error
	// returned gives the messages that came back since it was last read.
	returned chan []amqp.Return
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
		var collected []amqp.Return
		for {
			select {
			case r, open := <-returns:
				if !open {
					return
				}
				collected = append(collected, r)
			case ch.returned <- collected:
				collected = nil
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

// parcel is a message with its address.
type parcel struct {
	address
	amqp.Publishing
}

var errNacked = errors.New("the broker refused a message; a queue may be at its length limit")

// send publishes parcels in order, and only then waits for their confirms. It
// returns those that no queue took.
func (ch *channel) send(parcels []parcel) ([]amqp.Return, error) {
	confirms := make([]*amqp.DeferredConfirmation, len(parcels))
	err := ch.link.socket.corked(func() (err error) {
		for i := 0; i < len(parcels) && err == nil; i++ {
			p := &parcels[i]
			confirms[i], err = ch.PublishWithDeferredConfirm(p.exchange, p.key, true, false, p.Publishing)
		}
		return err
	})
	if err != nil {
		return nil, ch.cause(err)
	}
	for _, confirm := range confirms {
		if !confirm.Wait() {
			err = errNacked
		}
	}
	returned, open := <-ch.returned
	if err == nil && !open {
		err = amqp.ErrClosed
	}
	if err != nil {
		return nil, ch.cause(err)
	}
	return returned, nil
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

// classify marks err as an outage unless the broker is well and said no.
func classify(err error) error {
	refusal, ok := errors.AsType[*amqp.Error](err)
	if err == nil || errors.Is(err, errNacked) || errors.Is(err, failure.ErrConfig) ||
		ok && (refusal.Code == amqp.PreconditionFailed || refusal.Code == amqp.AccessRefused || refusal.Code == amqp.ContentTooLarge) {
		return err
	}
	return failure.Outage(err)
}
