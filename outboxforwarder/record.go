package outboxforwarder

import (
	"context"
	"time"

	"github.com/pgmill/pgmill/internal/destinations"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// DestinationStatus is how a recorded destination stands: its Service and Name,
// whether it is Served by a running forwarder, when it was last SeenAt, and how
// many rows are Waiting for it. Name is empty for rows that have no destination.
type DestinationStatus = destinations.Status

// The reasons for which [Admin.RemoveDestination] refuses.
var (
	ErrUnknownDestination = destinations.ErrUnknown
	ErrDestinationServed  = destinations.ErrServed
)

// Destinations lists the recorded destinations of all services. It reads each row.
func (a *Admin) Destinations(ctx context.Context) ([]DestinationStatus, error) {
	return destinations.List(ctx, a.pool, a.schema)
}

// RemoveDestination takes away a destination that no running forwarder has. The
// other forwarders soon delete the rows that waited only for it, but for parked
// ones. A forwarder that starts with it records it again.
func (a *Admin) RemoveDestination(ctx context.Context, service, name string) error {
	return destinations.Remove(ctx, a.pool, a.schema, service, name)
}

func (f *Forwarder) newServer() *destinations.Server {
	c := f.config
	// The grace outlasts a restart of the forwarders that still have the destination.
	server := &destinations.Server{Schema: f.schema, ID: wire.NewID(), Service: c.Service, KeyHeader: c.KeyHeader, Retired: c.Retired, Grace: 4 * c.Lease}
	for _, d := range f.destinations {
		if !d.BestEffort {
			server.Records = append(server.Records, destinations.Record{Name: d.Name, Address: d.address})
		}
	}
	return server
}

// beat is how often a running forwarder says that it serves its destinations.
func (f *Forwarder) beat() time.Duration { return max(f.config.Lease/3, time.Second) }

// announce records the destinations as served, and reports false if ctx ended first.
func (f *Forwarder) announce(ctx context.Context, server *destinations.Server, side *sidepool.Pool) bool {
	outage := retry.Outage{Logger: f.logger, What: "record the destinations"}
	for {
		err := server.Register(ctx, side, 3*f.beat())
		if err == nil {
			outage.Over()
			return true
		}
		if !outage.Wait(ctx, err) {
			return false
		}
	}
}

// keepServing announces the destinations until ctx ends, and then says that it has.
func (f *Forwarder) keepServing(ctx context.Context, server *destinations.Server, side *sidepool.Pool) {
	for running := true; running; {
		running = retry.Sleep(ctx, f.beat()) && f.announce(ctx, server, side)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	_ = server.Register(ctx, side, 0) // Otherwise the last announcement runs out.
}
