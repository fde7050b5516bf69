package rabbitmq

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
	declared sync.Map
	// routed holds the exchanges whose last message a queue took.
	routed     sync.Map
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
