package service_test

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/broadcast"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

type (
	SignedUp    struct{ ID string }
	TrialEnded  struct{ ID string }
	Charge      struct{ ID string }
	EndTrial    struct{ ID string }
	RunInvoices struct{}
	Receipt     struct{ Number string }
)

var contracts = envelopemarshal.MustNew(
	envelopemarshal.Derived[SignedUp]("accounts"),
	envelopemarshal.Derived[TrialEnded]("billing"),
	envelopemarshal.Derived[Charge]("billing"),
	envelopemarshal.Derived[EndTrial]("billing"),
	envelopemarshal.Derived[RunInvoices]("billing"),
)

type tenantKey struct{}

func withTenant(ctx context.Context, tenant string) context.Context {
	return context.WithValue(ctx, tenantKey{}, tenant)
}

func tenantOf(ctx context.Context) string {
	tenant, _ := ctx.Value(tenantKey{}).(string)
	return tenant
}

var tenants = service.Session{
	Save: func(ctx context.Context) map[string]string {
		return map[string]string{"tenant": tenantOf(ctx)}
	},
	Restore: func(ctx context.Context, values map[string]string) (context.Context, error) {
		return withTenant(ctx, values["tenant"]), nil
	},
	Begin: func(ctx context.Context) error {
		_, err := pgmill.Tx(ctx).Exec(ctx, `select set_config('app.tenant', $1, true)`, tenantOf(ctx))
		return err
	},
}

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := connect(ctx)
	defer pool.Close()
	mux, id := http.NewServeMux(), "ada"
	welcome := func(_ context.Context, event *SignedUp) error {
		fmt.Println("welcome,", event.ID)
		stop()
		return nil
	}
	addUp := func(context.Context, []*SignedUp) error { return nil }
	charge := func(context.Context, *Charge) error { return nil }
	runInvoices := func(context.Context, *RunInvoices) error { return nil }

	svc, err := service.New(ctx, pool, contracts, transport.Config{Service: "billing"})
	check(err)
	service.On(svc, "welcome", welcome)                       // func(context.Context, *SignedUp) error
	service.OnBatch(svc, "totals", addUp)                     // func(context.Context, []*SignedUp) error
	service.Handle(svc, charge, service.Rate(5, time.Second)) // func(context.Context, *Charge) error
	service.Handle(svc, runInvoices)
	svc.Schedule("invoices", "0 3 * * *", RunInvoices{})
	mux.Handle("/readyz", svc.Health())

	err = pgmill.InTx(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		// Insert the account in tx, and then:
		if err := svc.Publish(ctx, SignedUp{ID: id}, service.Key(id)); err != nil {
			return err
		}
		return svc.Send(ctx, EndTrial{ID: id}, service.After(14*24*time.Hour), service.ID("trial:"+id))
	})
	check(err)

	check(svc.Run(ctx))
	// Output: welcome, ada
}

func ExampleCall() {
	ctx := context.Background()
	pool := connect(ctx)
	defer pool.Close()
	svc, err := service.New(ctx, pool, contracts, transport.Config{Service: "billing"})
	check(err)
	defer svc.Close()

	service.HandleCall(svc, func(ctx context.Context, c *Charge) (Receipt, error) {
		return Receipt{Number: "R-" + c.ID}, nil
	})
	go func() { check(svc.Run(ctx)) }()

	receipt, err := service.Call[Receipt](ctx, svc, Charge{ID: "7"})
	fmt.Println(receipt.Number, err)
	// Output: R-7 <nil>
}

func ExampleService_Router() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := connect(ctx)
	defer pool.Close()
	svc, err := service.New(ctx, pool, contracts, transport.Config{Service: "billing"})
	check(err)
	audit := func(msg *message.Message) error {
		fmt.Println(string(msg.Payload))
		stop()
		return nil
	}

	svc.Router().AddMiddleware(middleware.Timeout(time.Minute))
	svc.Router().AddConsumerHandler("audit", "accounts.signed-up", svc.Transport().Subscriber(), audit)

	check(svc.Publish(ctx, SignedUp{ID: "ada"}))
	check(svc.Run(ctx))
	// Output: {"ID": "ada"}
}

func ExampleOnEveryReplica() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := connect(ctx)
	defer pool.Close()
	svc, err := service.New(ctx, pool, contracts, transport.Config{Service: "billing"})
	check(err)
	evict := func(_ context.Context, event *SignedUp) error {
		fmt.Println("evicting", event.ID)
		stop()
		return nil
	}
	evictAll := func(context.Context) { fmt.Println("evicting everything") }

	service.OnEveryReplica(svc, evict) // func(context.Context, *SignedUp) error
	service.OnMissed(svc, evictAll)    // func(context.Context)

	check(svc.Publish(ctx, SignedUp{ID: "ada"}))
	check(svc.Run(ctx))
	// Output: evicting ada
}

func ExampleBroadcast() {
	ctx := context.Background()
	pool := connect(ctx)
	defer pool.Close()
	svc, err := service.New(ctx, pool, contracts, transport.Config{Service: "billing"})
	check(err)
	defer svc.Close()
	mux := http.NewServeMux()

	topic := service.Broadcast[SignedUp](svc)
	mux.HandleFunc("GET /live", func(w http.ResponseWriter, r *http.Request) {
		events, err := svc.Broadcasts().Subscribe(r.Context(), topic)
		if err != nil {
			http.Error(w, "try again", http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		stream := http.NewResponseController(w)
		_ = stream.Flush()
		for msg := range events {
			if broadcast.Missed(msg) {
				fmt.Fprint(w, "data: reload\n\n")
			} else {
				fmt.Fprint(w, "data: signed up\n\n")
			}
			_ = stream.Flush()
			msg.Ack()
		}
	})

	go func() { check(svc.Run(ctx)) }()
	server := httptest.NewServer(mux)
	defer server.Close()
	page, err := server.Client().Get(server.URL + "/live")
	check(err)
	defer page.Body.Close()
	check(svc.Publish(ctx, SignedUp{ID: "ada"}))
	line, err := bufio.NewReader(page.Body).ReadString('\n')
	check(err)
	fmt.Print(line)
	// Output: data: signed up
}

func connect(ctx context.Context) *pgxpool.Pool {
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	return pool
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
