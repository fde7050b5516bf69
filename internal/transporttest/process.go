package transporttest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

// killer is the id of a message whose handler ends the process.
const killer = "killer"

const processName = "replica of the transport suite"

func init() { testenv.RegisterChild(processName, runProcess) }

// startProcess runs a replica in a process of its own, and waits until it consumes.
func (w *World) startProcess(maxDeliveries int) *testenv.Child {
	child := w.launch(maxDeliveries)
	child.WaitLine("running")
	return child
}

func (w *World) launch(maxDeliveries int) *testenv.Child {
	return testenv.StartChild(w.T, processName, append([]string{
		w.URL, w.Topic, "PGMILL_TRANSPORT=" + w.Transport, "PGMILL_SERVICE=" + w.Service,
		"PGMILL_CONSUMER_MAX_DELIVERIES=" + strconv.Itoa(maxDeliveries),
		"PGMILL_CONSUMER_LEASE=1s", "PGMILL_FORWARDER_LEASE=1s",
	}, w.variables...)...)
}

// runProcess takes the database's URL, the topic and the config's variables.
func runProcess(args []string) error {
	ctx, logger := context.Background(), watermill.NewStdLogger(false, false)
	config, err := transport.Parse(nil, args[2:])
	if err != nil {
		return err
	}
	pool, err := pgxpool.New(ctx, args[0])
	if err != nil {
		return err
	}
	t, err := transport.Open(ctx, pool, config, logger)
	if err != nil {
		return err
	}
	inbox, inboxErr := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, logger)
	forwarder, forwarderErr := t.NewForwarder()
	router, routerErr := message.NewRouter(message.RouterConfig{}, nil)
	if err := errors.Join(inboxErr, forwarderErr, routerErr); err != nil {
		return err
	}
	router.AddPlugin(inbox.Plugin())
	router.AddConsumerHandler("book", args[1], t.Subscriber(), func(msg *message.Message) error {
		if msg.UUID == killer {
			os.Exit(3)
		}
		return Apply("book")(msg)
	})

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return t.Run(ctx, router) })
	select {
	case <-t.Running():
		fmt.Println("running")
		group.Go(func() error { return forwarder.Run(ctx) })
	case <-ctx.Done():
	}
	return group.Wait()
}
