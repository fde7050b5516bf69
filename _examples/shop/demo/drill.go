package demo

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/admin"
)

//go:embed faults.sql
var faultsSQL string

const (
	// customers is how many orders are being sent at once.
	customers = 8
	// kills is how often a process is killed, evenly spread over the orders.
	kills = 3
)

// Drill places orders while things go wrong, waits until the shop is at rest,
// stops the services, and reports. It fails unless the books balance.
func (s *Shop) Drill(ctx context.Context, count int) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.crashed, func() { cancel(context.Cause(s.crashed)) })()

	orders := plan(count)
	if err := s.installFaults(ctx, orders); err != nil {
		return fmt.Errorf("install the faults: %w", err)
	}
	s.printf("\nPlacing %d orders\n", count)
	began := time.Now()
	placed := make(chan struct{})
	group, running := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(placed)
		return s.placeAll(running, orders)
	})
	group.Go(func() error { return s.watch(running, began, placed) })
	err := group.Wait()
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if err != nil && !errors.Is(err, errStalled) {
		return s.explain(err)
	}
	elapsed := time.Since(began)
	return s.explain(errors.Join(err, s.stopServices(), s.summarise(ctx, elapsed), s.Audit(ctx)))
}

func (s *Shop) installFaults(ctx context.Context, orders []order) error {
	if _, err := s.Pool.Exec(ctx, faultsSQL); err != nil {
		return err
	}
	for _, o := range orders {
		if o.failsAt == "" {
			continue
		}
		if _, err := s.Pool.Exec(ctx, `create sequence `+pgx.Identifier{"demo", o.failsAt + " " + o.id}.Sanitize()); err != nil {
			return err
		}
	}
	return nil
}

// placeAll sends the orders, kills the processes in turn on the way, and records
// the storefront's answers.
func (s *Shop) placeAll(ctx context.Context, orders []order) error {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: customers}}
	defer client.CloseIdleConnections()
	ids, accepted := make([]string, len(orders)), make([]bool, len(orders))
	group, sending := errgroup.WithContext(ctx)
	group.SetLimit(customers)
	for i, o := range orders {
		if sending.Err() != nil {
			break
		}
		if i == (s.killed+1)*len(orders)/(kills+1) {
			if err := s.restart(sending, s.killed%len(s.processes)); err != nil {
				group.Go(func() error { return err })
			}
		}
		ids[i] = o.id
		group.Go(func() (err error) {
			accepted[i], err = s.place(sending, client, o)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	_, err := s.Pool.Exec(ctx, `insert into demo.answers select * from unnest($1::text[], $2::boolean[])`, ids, accepted)
	return err
}

var errStalled = fmt.Errorf("no order has moved for %v", patience)

// progress counts orders. unfinished also counts stock that is yet to be
// released, payments that are yet to be voided and parcels that are yet to be collected.
type progress struct{ committed, reserved, paid, shipped, cancelled, unfinished int }

const progressSQL = `
	select count(*), count(*) filter (where reserved), count(*) filter (where paid), count(shipment), count(cause),
		count(*) - count(shipment) - count(cause)
		+ (select count(*) from payments.payments where status = 'pending')
		+ (select count(*) from fulfilment.reservations join storefront.orders on id = order_id where cause is not null)
		+ (select count(*) from fulfilment.shipments where collected_at is null)
	from storefront.orders`

// watch shows progress until every order has been placed and has come to its end.
func (s *Shop) watch(ctx context.Context, began time.Time, placed <-chan struct{}) error {
	var last progress
	var wasEmpty bool
	moved, printed := began, began
	for tick := time.Tick(500 * time.Millisecond); ; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-tick:
		}
		done := false
		select {
		case <-placed:
			done = true
		default:
		}
		if err := s.timeOutUnapproved(ctx); err != nil {
			return err
		}
		var p progress
		if err := s.Pool.QueryRow(ctx, progressSQL).Scan(&p.committed, &p.reserved, &p.paid, &p.shipped, &p.cancelled, &p.unfinished); err != nil {
			return err
		}
		if done = done && p.unfinished == 0; done {
			left, err := s.countLeft(ctx)
			if err != nil {
				return err
			}
			// It takes two looks, since a repeat that is passing through the broker is in no table.
			done, wasEmpty = wasEmpty && left.waiting == 0, left.waiting == 0
		}
		if done || time.Since(printed) > 1750*time.Millisecond {
			printed = time.Now()
			s.printf("%5.1fs  committed %5d   reserved %5d   paid %5d   shipped %5d   cancelled %4d\n",
				time.Since(began).Seconds(), p.committed, p.reserved, p.paid, p.shipped, p.cancelled)
		}
		switch {
		case done:
			return nil
		case p != last:
			last, moved = p, time.Now()
		case time.Since(moved) > patience:
			return errStalled
		}
	}
}

// timeOutUnapproved spares the demo the wait for payments that will never come, by
// running those orders' timeouts now. All other timeouts stay until they are cancelled.
func (s *Shop) timeOutUnapproved(ctx context.Context) error {
	rows, _ := s.Pool.Query(ctx, `select id from storefront.orders where status = 'placed' and reserved and card = $1`, provider.UnapprovedCard)
	ids, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return err
	}
	for _, id := range ids {
		timeout := admin.Filter{Store: admin.Intents, States: []admin.State{admin.Scheduled}, Key: id}
		if _, err := s.Admin.Apply(ctx, admin.RunNow, timeout, nil); err != nil {
			return fmt.Errorf("run the timeout of %s: %w", id, err)
		}
	}
	return nil
}

const summarySQL = `
	select
		(select count(*) from demo.answers), (select count(*) from demo.answers where not accepted),
		count(*), count(*) filter (where status = 'confirmed'),
		count(*) filter (where cause = 'shortage'), count(*) filter (where cause = 'declined'), count(*) filter (where cause = 'unpaid'),
		(select count(*) from fulfilment.shipments), (select count(*) from fulfilment.collections where parcels > 0),
		(select count(cents) from provider.charges),
		(select coalesce(sum(cents), 0) from provider.charges),
		(select count(last_value) from pg_sequences where schemaname = 'demo'), (select count(*) from demo.repeats)
	from storefront.orders`

// summarise prints what happened, as the database has it.
func (s *Shop) summarise(ctx context.Context, elapsed time.Duration) error {
	var sent, rolledBack, committed, confirmed, short, declined, unpaid, shipments, collections, charges, cents, failures, repeats int
	err := s.Pool.QueryRow(ctx, summarySQL).Scan(
		&sent, &rolledBack, &committed, &confirmed, &short, &declined, &unpaid, &shipments, &collections, &charges, &cents, &failures, &repeats)
	if err != nil {
		return err
	}
	s.printf("\nOrders   %d placed: %d committed, %d rolled back\n", sent, committed, rolledBack)
	s.printf("Ends     %d confirmed, %d cancelled for a shortage, %d for a declined card, %d timed out\n", confirmed, short, declined, unpaid)
	s.printf("Effects  %d shipments in %d collections, %d charges worth EUR %d.%02d\n", shipments, collections, charges, cents/100, cents%100)
	s.printf("Faults   %d handlers failed once, %d events sent twice, %d processes killed\n", failures, repeats, s.killed)
	s.printf("Rate     %.0f orders a second from end to end, %.1f s on %s\n\n", float64(sent)/elapsed.Seconds(), elapsed.Seconds(), s.options.Transport)
	if failures == 0 || repeats == 0 {
		return errors.New("the faults did not occur, so the run proves nothing")
	}
	return nil
}
