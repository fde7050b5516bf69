package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/pgmill/pgmill/admin"
)

type changing struct {
	choice
	All bool `help:"Choose every one. Without it, a ref, an id or a filter is required."`
}

type (
	retryCmd  struct{ changing }
	runNowCmd struct{ changing }
	cancelCmd struct {
		changing
		consent
	}
	discardCmd struct {
		changing
		consent
	}
)

func (c retryCmd) Run(ctx context.Context, e *env, k kind) error {
	return c.change(ctx, e, k, admin.Retry, "Retried", consent{Yes: true})
}

func (c runNowCmd) Run(ctx context.Context, e *env, k kind) error {
	return c.change(ctx, e, k, admin.RunNow, "Started", consent{Yes: true})
}

func (c cancelCmd) Run(ctx context.Context, e *env, k kind) error {
	return c.change(ctx, e, k, admin.Cancel, "Cancelled", c.consent)
}

func (c discardCmd) Run(ctx context.Context, e *env, k kind) error {
	return c.change(ctx, e, k, admin.Discard, "Discarded", c.consent)
}

// change counts the entries, asks, and then acts on those that were there to be counted.
func (c changing) change(ctx context.Context, e *env, k kind, v admin.Verb, past string, y consent) error {
	if !c.All && !c.narrows() {
		return usage("choose the %ss to %s: give refs, message ids, a filter or --all", k.noun(), v)
	}
	s, err := c.search(ctx, e, k, v, exactly)
	if err != nil {
		return err
	}
	chosen, places, uncounted, err := s.count(ctx)
	if err != nil {
		return err
	}
	if chosen == 0 && uncounted == nil {
		if err := s.requireService(ctx, c.choice); err != nil {
			return err
		}
		s.filters = nil
	} else if err := y.confirm(ctx, e.terminal, fmt.Sprintf("delete %s from %s for good%s", counted(chosen, s.noun), listed(places),
		when(uncounted != nil, fmt.Sprintf(", and any that could not be counted (%s)", listed(uncounted))))); err != nil {
		return err
	} else if !y.Yes {
		// While the operator thought, older entries may have come into a chosen state.
		if n, _, _, err := s.count(ctx); err != nil {
			return err
		} else if n > chosen {
			return fmt.Errorf("%s match by now, not %d, so nothing was changed", counted(n, s.noun), chosen)
		}
	}

	var changed atomic.Int64
	var errs []error
	stop := e.progress(func() string { return fmt.Sprintf("%s %d of %d", past, changed.Load(), chosen) })
	for _, f := range s.filters {
		before := changed.Load()
		result, err := s.admin.Apply(ctx, v, f, func(r admin.Result) { changed.Store(before + r.Changed) })
		if changed.Store(before + result.Changed); err != nil && (ctx.Err() == nil || errs == nil) {
			errs = append(errs, err)
		}
	}
	stop()
	n := changed.Load()
	if errs != nil {
		return fmt.Errorf("%s %d of %s: %w", strings.ToLower(past), n, counted(chosen, s.noun), errors.Join(errs...))
	}
	err = e.result(map[string]int64{"chosen": chosen, strings.ToLower(past): n}, func() { e.say("%s %s.", past, counted(n, s.noun)) })
	switch {
	case err != nil || n >= chosen:
		return err
	case v == admin.Retry && admin.State(k) == admin.Unrouted:
		return fmt.Errorf("%d of the %d chosen still have no queue bound to their topic", chosen-n, chosen)
	}
	return fmt.Errorf("%d of the %d chosen were left: they began to run, are locked, were changed meanwhile, or have nowhere to go", chosen-n, chosen)
}

// count counts the entries and names their places, and the tables that it cannot read.
// It leaves what is stored or set aside after the first count out of the search.
func (s *search) count(ctx context.Context) (total int64, places, uncounted []string, err error) {
	defer s.progress(func() string { return "Counting" })()
	for i, f := range s.filters {
		o, err := s.admin.Overview(ctx, f)
		if err != nil {
			return 0, nil, nil, err
		}
		s.filters[i].AsOf = cmp.Or(f.AsOf, o.At)
		for _, p := range o.Places {
			for _, n := range p.Counts {
				total, places = total+n, append(places, placeName(p))
			}
		}
		for _, p := range o.Problems {
			if p.Err != nil {
				uncounted = append(uncounted, p.Err.Error())
			}
		}
	}
	return total, distinct(places), distinct(uncounted), nil
}

// placeName is a queue's name, or else the schema's.
func placeName(p admin.Place) string {
	if p.Store == admin.Queue {
		return p.Name
	}
	return p.Schema
}
