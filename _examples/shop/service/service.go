// Package service runs the shop's services, in a process each or all in one.
// It gives each a schema with an outbox and an inbox, and connects those to the
// configured transport.
package service

import (
	"context"
	_ "embed"
	"net/http"
	"os"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/transport"
)

// Service is one part of the shop.
type Service struct {
	// Name is also that of its schema and its queue.
	Name string
	// Tables is SQL that creates its tables if they are missing.
	Tables string
	// Setup returns its event handlers.
	Setup func(*Kit) ([]inboxmiddleware.Handler, error)
}

// Kit is what a service is built from.
type Kit struct {
	Pool   *pgxpool.Pool
	Logger watermill.LoggerAdapter
	// Config names the service's own schema for the outbox, the inbox and intents.
	Config transport.Config
	// Events writes to the service's outbox, in the transaction of the context.
	Events *cqrs.EventBus
	// Router and Mux are those of the process.
	Router *message.Router
	Mux    *http.ServeMux
	// Go adds a task, which starts with the process and must end with its context.
	Go func(task func(context.Context) error)
}

//go:embed shop.yaml
var configFile []byte

// Config returns the settings of shop.yaml, overridden by the PGMILL_* variables
// of the environment and then by those given.
func Config(variables ...string) (transport.Config, error) {
	return transport.Parse(configFile, append(os.Environ(), variables...))
}
