package consoletest

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/console"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type (
	OrderPlaced struct {
		OrderID  string `json:"orderId"`
		Customer string `json:"customer"`
		Ledger   uint64 `json:"ledgerEntry"`
		Lines    []Line `json:"lines"`
		// Trouble names the service that fails on it, and Error is what that says.
		Trouble string `json:"trouble,omitempty"`
		Error   string `json:"error,omitempty"`
	}
	Line struct {
		SKU      string `json:"sku"`
		Quantity int    `json:"quantity"`
	}
	OrderAmended    struct{ OrderID string }
	PaymentCaptured struct{ OrderID string }
	ReviewLeft      struct{ Stars int }
	SendReceipt     struct{ OrderID string }
	EndTrial        struct{ Account string }
	RunInvoices     struct{}
)

var contracts = envelopemarshal.MustNew(
	envelopemarshal.Contract[OrderPlaced]("ordering.order-placed", 1),
	envelopemarshal.Contract[OrderAmended]("ordering.order-amended", 1),
	envelopemarshal.Contract[PaymentCaptured]("billing.payment-captured", 1),
	envelopemarshal.Contract[ReviewLeft]("reviews.review-left", 1),
	envelopemarshal.Contract[SendReceipt]("billing.send-receipt", 1),
	envelopemarshal.Contract[EndTrial]("billing.end-trial", 1),
	envelopemarshal.Contract[RunInvoices]("billing.run-invoices", 1),
)

// shop is two running services with a console. Billing gives up on a message after
// two failures, and shipping waits a quarter of an hour after one.
type shop struct {
	t        *testing.T
	database string
	pool     *pgxpool.Pool
	admin    *admin.Admin
	billing  *service.Service
	// mended ends all trouble.
	mended atomic.Bool

	mu      sync.Mutex
	charged []string
}

func openShop(t *testing.T) *shop {
	s := &shop{t: t, database: testenv.URL(t)}
	s.pool = testenv.Connect(t, s.database)
	s.billing, _ = s.start("billing", transport.ConsumerConfig{MaxDeliveries: 2, RetryDelay: time.Millisecond}, func(svc *service.Service) {
		service.On(svc, "charge-card", func(ctx context.Context, e *OrderPlaced) error {
			if err := s.trouble("billing", e); err != nil {
				return err
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			s.charged = append(s.charged, e.OrderID)
			return svc.Publish(ctx, PaymentCaptured{e.OrderID}, service.Key(e.OrderID))
		})
		service.Handle(svc, func(_ context.Context, c *SendReceipt) error {
			return fmt.Errorf("sending the receipt for %s: smtp: 550 mailbox unavailable", c.OrderID)
		}, service.Attempts(1))
		service.Handle(svc, func(context.Context, *EndTrial) error { return nil })
		service.Handle(svc, func(context.Context, *RunInvoices) error { return nil })
		svc.Schedule("invoices", "CRON_TZ=Europe/Paris 0 3 1 * *", RunInvoices{})
		svc.Schedule("reconcile", "@every 6h", RunInvoices{})
	})
	s.start("shipping", transport.ConsumerConfig{RetryDelay: 15 * time.Minute, MaxRetryDelay: time.Hour}, func(svc *service.Service) {
		service.On(svc, "reserve-stock", func(_ context.Context, e *OrderPlaced) error { return s.trouble("shipping", e) })
		service.On(svc, "amend-parcel", func(context.Context, *OrderAmended) error { return nil })
		service.On(svc, "book-courier", func(context.Context, *PaymentCaptured) error { return nil })
	})
	var err error
	s.admin, err = admin.New(t.Context(), s.pool, admin.Config{Budget: time.Minute})
	require.NoError(t, err)
	return s
}

func (s *shop) trouble(name string, e *OrderPlaced) error {
	if e.Trouble != name || s.mended.Load() {
		return nil
	}
	return fmt.Errorf("order %s: %s", e.OrderID, e.Error)
}

var quiet = slog.New(slog.DiscardHandler)

func (s *shop) start(name string, consumer transport.ConsumerConfig, register func(*service.Service)) (svc *service.Service, stop func()) {
	config := transport.Config{Service: name, Consumer: consumer}
	svc, err := service.New(s.t.Context(), testenv.Connect(s.t, s.database), contracts, config, service.WithLogger(quiet))
	require.NoError(s.t, err)
	register(svc)
	ended := make(chan error, 1)
	go func() { ended <- svc.Run(context.Background()) }()
	select {
	case <-svc.Running():
	case err := <-ended:
		require.NoError(s.t, err)
	}
	stop = sync.OnceFunc(func() {
		assert.NoError(s.t, svc.Close())
		assert.NoError(s.t, <-ended)
	})
	s.t.Cleanup(stop)
	return svc, stop
}

// order places the orders numbered from first to last.
func (s *shop) order(first, last int, trouble, text string) {
	require.NoError(s.t, pgmill.InTx(s.t.Context(), s.pool, func(ctx context.Context, _ pgx.Tx) error {
		for n := first; n <= last; n++ {
			e := OrderPlaced{fmt.Sprint("ord-", n), "customer-318", 9007199254740993, []Line{{"rye-flour", 2}, {"millstone", 1}}, trouble, text}
			if err := s.billing.Publish(ctx, e, service.Key(e.OrderID)); err != nil {
				return err
			}
		}
		return nil
	}))
}

func (s *shop) chargedOrders() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return append([]string{}, s.charged...)
}

func (s *shop) count(f admin.Filter, states ...admin.State) int {
	f.States = states
	count, err := s.admin.Count(s.t.Context(), f)
	require.NoError(s.t, err)
	return int(count.Total)
}

func (s *shop) await(n int, f admin.Filter, states ...admin.State) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(n, " entries to be ", states), func() bool { return s.count(f, states...) == n })
}

// serve mounts a console under a prefix, and returns its address.
func serve(t *testing.T, a *admin.Admin, access console.Access) string {
	ui, err := console.New(a, console.Config{
		Title: "Production", Logger: quiet,
		Authorize: func(*http.Request) console.User { return console.User{Name: "on-call", Access: access} },
	})
	require.NoError(t, err)
	mux := http.NewServeMux()
	mux.Handle("/ops/pgmill/", ui)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL + "/ops/pgmill/"
}
