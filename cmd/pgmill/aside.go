package main

import (
	"context"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"unicode/utf8"
)

// asideCmd serves all four kinds.
type asideCmd struct {
	List    listCmd    `cmd:"" help:"List ${entries}, a line each."`
	Show    showCmd    `cmd:"" help:"Print ${entries} in full, with headers and payload."`
	Retry   retryCmd   `cmd:"" help:"Send ${entries} on their way again."`
	Discard discardCmd `cmd:"" help:"Delete ${entries} for good."`
}

type listing struct {
	choice
	Limit uint32 `default:"100" help:"The most to print, or 0 for all."`
}

// print passes the chosen entries through keep, and prints them as JSON or with text.
func (l listing) print(ctx context.Context, e *env, k kind, keep func(entry) entry, text func([]entry)) error {
	s, err := l.search(ctx, e, k)
	if err != nil {
		return err
	}
	entries := []entry{}
	more, err := s.each(ctx, int(l.Limit), func(_ string, found entry) { entries = append(entries, keep(presentable(found))) })
	if err != nil {
		return err
	}
	err = e.result(map[string]any{"entries": entries, "truncated": more}, func() {
		if len(entries) == 0 {
			e.say("Found no %ss in %s.", k.noun, listed(s.names))
		} else {
			text(entries)
		}
	})
	if more {
		e.note("There are more than these %d. Narrow the choice, raise --limit, or use --limit 0 for all.", len(entries))
	}
	return err
}

// presentable hides passwords in the reason, and leaves JSON no nulls.
func presentable(e entry) entry {
	e.At, e.Reason = e.At.UTC(), redact(e.Reason)
	if e.Headers == nil {
		e.Headers = map[string]string{}
	}
	if e.Payload == nil {
		e.Payload = []byte{}
	}
	return e
}

type listCmd struct{ listing }

func (c listCmd) Run(ctx context.Context, e *env, k kind) error {
	withoutBody := func(found entry) entry {
		if !e.json {
			found.Headers, found.Payload = nil, nil
		}
		return found
	}
	return c.print(ctx, e, k, withoutBody, func(entries []entry) {
		rows := table{{"REF", "MESSAGE ID", "TOPIC", "AT", "ATTEMPTS", "REASON"}}
		for _, m := range entries {
			rows.add(m.Ref, clip(m.MessageID), clip(m.Topic), stamp(m.At), m.Attempts, clip(m.Reason))
		}
		e.table(rows)
	})
}

type showCmd struct{ listing }

func (c showCmd) Run(ctx context.Context, e *env, k kind) error {
	return c.print(ctx, e, k, func(found entry) entry { return found }, func(entries []entry) {
		for i, m := range entries {
			if i > 0 {
				e.say("")
			}
			m.show(e.console)
		}
	})
}

func (e entry) show(c *console) {
	c.table(table{{"Ref:", e.Ref}, {"Message id:", e.MessageID}, {"Topic:", e.Topic}, {"At:", stamp(e.At)}, {"Attempts:", e.Attempts}})
	block := func(title, text string) {
		if text = strings.TrimSuffix(text, "\n"); text != "" {
			c.say("%s:\n  %s", title, strings.ReplaceAll(text, "\n", "\n  "))
		}
	}
	block("Reason", e.Reason)
	var headers []string
	for _, name := range slices.Sorted(maps.Keys(e.Headers)) {
		headers = append(headers, oneLine(name+": "+e.Headers[name]))
	}
	block("Headers", strings.Join(headers, "\n"))
	payload := string(e.Payload)
	if !utf8.ValidString(payload) {
		payload = hex.Dump(e.Payload)
	}
	block("Payload ("+counted(len(e.Payload), "byte")+")", payload)
}

type changing struct {
	choice
	All bool `help:"Choose every one. Without it, a ref, an id or a filter is required."`
}

type retryCmd struct{ changing }

func (c retryCmd) Run(ctx context.Context, e *env, k kind) error {
	return c.change(ctx, e, k, retry, consent{Yes: true})
}

type discardCmd struct {
	changing
	consent
}

func (c discardCmd) Run(ctx context.Context, e *env, k kind) error {
	return c.change(ctx, e, k, discard, c.consent)
}

// change first collects the keys, and then acts on those alone. So what is set
// aside after the operator was asked is safe, and a retry that fails again ends.
func (c changing) change(ctx context.Context, e *env, k kind, do verb, y consent) error {
	if !c.All && !c.narrows() {
		return usage("choose the %ss to %s: give refs, message ids, a filter or --all", k.noun, do)
	}
	s, err := c.search(ctx, e, k)
	if err != nil {
		return err
	}
	keys, chosen := map[string][]string{}, int64(0)
	if _, err = s.each(ctx, 0, func(name string, found entry) {
		keys[name] = append(keys[name], found.key)
		chosen++
	}); err != nil {
		return err
	}
	if chosen > 0 {
		action := fmt.Sprintf("delete %s from %s for good", counted(chosen, k.noun), listed(slices.Sorted(maps.Keys(keys))))
		if err := y.confirm(ctx, e.console, action); err != nil {
			return err
		}
	}
	past := pick(do, "Retried", "Discarded")
	var changed atomic.Int64
	stop := e.progress(func() string {
		if n := changed.Load(); n > 0 {
			return fmt.Sprintf("%s %d of %d", past, n, chosen)
		}
		return "Working on " + counted(chosen, k.noun)
	})
	err = s.apply(ctx, do, keys, &changed)
	stop()
	n := changed.Load()
	if err != nil {
		return fmt.Errorf("stopped after %d of %s: %w", n, counted(chosen, k.noun), err)
	}
	err = e.result(map[string]int64{"chosen": chosen, strings.ToLower(past): n}, func() { e.say("%s %s.", past, counted(n, k.noun)) })
	if err == nil && n < chosen {
		return fmt.Errorf("%d of the %d chosen %s", chosen-n, chosen, pick(do, k.stuck, goneMeanwhile))
	}
	return err
}

func (s *search) apply(ctx context.Context, do verb, keys map[string][]string, changed *atomic.Int64) error {
	for _, name := range s.names {
		for batch := range slices.Chunk(keys[name], s.shelves[name].batchSize()) {
			if err := ctx.Err(); err != nil {
				return err
			}
			// An interrupt lets the batch finish, so that the count is true.
			n, err := s.shelves[name].change(context.WithoutCancel(ctx), do, batch)
			if changed.Add(n); err != nil {
				return err
			}
		}
	}
	return nil
}
