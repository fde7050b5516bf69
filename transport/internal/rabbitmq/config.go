package rabbitmq

import (
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// Secret is text that holds a password. It prints and marshals as "[redacted]".
type Secret string

const redacted = "[redacted]"

// Format implements fmt.Formatter for every verb.
func (s Secret) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, redacted) }

// MarshalText implements encoding.TextMarshaler.
func (s Secret) MarshalText() ([]byte, error) { return []byte(redacted), nil }

// Config configures the amqp transport. A zero field means its default.
type Config struct {
	// URL is the broker's amqp:// or amqps:// address.
	URL Secret
	// QueuePerTopic gives a service one queue for each topic instead of one for
	// all. Order per key then holds within a topic only.
	QueuePerTopic bool
	// Quorum declares replicated quorum queues instead of classic ones.
	Quorum bool
	// Versions is how many versions of each topic a subscriber links to its
	// queue, for publishers that are not pgmill. Default 1.
	Versions int
	// Prefetch is how many messages are fetched ahead. Default 256.
	Prefetch int
	// PublishTimeout bounds a Publish, and any other request. Default 30 s.
	PublishTimeout time.Duration
	// ConsumerTimeout is the broker's consumer_timeout. No message waits for room
	// in the service's queue for more than a quarter of it. Default 30 minutes.
	ConsumerTimeout time.Duration
	// MaxMessageBytes limits payload and metadata together. Default 16 MiB, at most 64 MiB.
	MaxMessageBytes int
	// DisableStartupCheck lets a service start while the broker is down.
	DisableStartupCheck bool
}

// WithDefaults fills in the zero fields, and refuses those that cannot work.
func (c Config) WithDefaults() (Config, error) {
	err := errors.Join(
		checkURL(string(c.URL)),
		failure.Default("amqp.versions", &c.Versions, 1),
		failure.Default("amqp.prefetch", &c.Prefetch, 256),
		failure.Default("amqp.publishTimeout", &c.PublishTimeout, 30*time.Second),
		failure.Default("amqp.consumerTimeout", &c.ConsumerTimeout, 30*time.Minute),
	)
	if invalid := wire.Limit(&c.MaxMessageBytes); invalid != nil {
		err = errors.Join(err, fmt.Errorf("amqp.maxMessageBytes: %w", invalid))
	}
	if c.Prefetch > math.MaxUint16 {
		err = errors.Join(err, failure.Config("amqp.prefetch", "%d is more than %d", c.Prefetch, math.MaxUint16))
	}
	if c.Versions > maxVersions {
		err = errors.Join(err, failure.Config("amqp.versions", "%d is more than %d", c.Versions, maxVersions))
	}
	return c, err
}

const maxVersions = 100

// address is the broker's host, port and virtual host.
func (c Config) address() string {
	uri, _ := amqp.ParseURI(string(c.URL)) // WithDefaults has checked it.
	return fmt.Sprintf("%s:%d/%s", uri.Host, uri.Port, uri.Vhost)
}

// checkURL never quotes the URL, nor the parser's error, which does.
func checkURL(url string) error {
	if url == "" {
		return nil // Code may still set it.
	}
	// A password with an unescaped / ? or # would be read as a host and a path,
	// and show up in the error of the dial.
	_, rest, _ := strings.Cut(url, "://")
	end := strings.IndexAny(rest, "/?#")
	if _, err := amqp.ParseURI(url); err != nil || rest == "" || end >= 0 && strings.Contains(rest[end:], "@") {
		return failure.Config("amqp.url", "is not of the form amqp[s]://user:password@host:port/vhost; percent-encode special characters in the password and the vhost")
	}
	return nil
}
