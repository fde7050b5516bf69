package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// choice is the arguments that pick entries. An entry must pass every flag.
type choice struct {
	Names     []given `arg:"" optional:"" name:"ref-or-id" help:"Refs from a listing, or message ids."`
	Queue     given   `placeholder:"NAME" help:"Only dead letters of this pgmq queue."`
	Topic     given   `placeholder:"TOPIC" help:"Only this topic."`
	Reason    given   `placeholder:"TEXT" help:"Only those whose reason contains this text."`
	OlderThan age     `placeholder:"AGE" help:"Only those set aside longer ago than this, such as 12h or 30d."`
}

func (c choice) narrows() bool {
	return len(c.Names) > 0 || c.Queue+c.Topic+c.Reason != "" || c.OlderThan != 0
}

// search is a choice among a kind's shelves.
type search struct {
	*env
	kind    kind
	shelves map[string]shelf
	names   []string // Of the shelves, sorted.
	filter  filter
	wanted  []given
}

func (c choice) search(ctx context.Context, e *env, k kind) (*search, error) {
	if err := e.connect(ctx); err != nil {
		return nil, err
	}
	shelves, err := k.open(ctx, e, string(c.Queue))
	s := &search{e, k, shelves, slices.Sorted(maps.Keys(shelves)), filter{topic: string(c.Topic), reason: string(c.Reason)}, c.Names}
	if err == nil && c.OlderThan != 0 {
		err = e.pool.QueryRow(ctx, `select now()`).Scan(&s.filter.before)
		s.filter.before = s.filter.before.Add(-time.Duration(c.OlderThan))
	}
	return s, err
}

// filters returns what to look for on one shelf: all its refs at once, and each message id.
func (s *search) filters(shelfName string) (all []filter) {
	if len(s.wanted) == 0 {
		return []filter{s.filter}
	}
	byKey := s.filter
	for _, name := range s.wanted {
		place, key, _ := strings.Cut(string(name), "/")
		if s.shelves[place] == nil || key == "" {
			byID := s.filter
			byID.messageID = string(name)
			all = append(all, byID)
		} else if place == shelfName {
			byKey.keys = append(byKey.keys, key)
		}
	}
	if byKey.keys != nil {
		all = append(all, byKey)
	}
	return all
}

// each visits the chosen entries, up to limit unless that is zero, and reports
// whether there are more. A ref or id that matches nothing is an error.
func (s *search) each(ctx context.Context, limit int, visit func(shelfName string, e entry)) (more bool, err error) {
	var found atomic.Int64
	defer s.progress(func() string {
		if n := found.Load(); n > 0 {
			return "Found " + counted(n, s.kind.noun)
		}
		return "Searching"
	})()
	if limit > 0 {
		s.filter.enough = limit + 1
	}
	refs, ids := map[string]bool{}, map[string]bool{}
	for _, name := range s.names {
		for _, f := range s.filters(name) {
			for e, err := range matching(ctx, s.shelves[name], f) {
				if err != nil {
					return false, err
				}
				if e.Ref = ref(name, e.key); refs[e.Ref] {
					continue
				}
				if limit > 0 && len(refs) == limit {
					return true, nil
				}
				if refs[e.Ref] = true; len(s.wanted) > 0 {
					ids[e.MessageID] = true
				}
				found.Add(1)
				visit(name, e)
			}
		}
	}
	for _, name := range s.wanted {
		if !refs[string(name)] && !ids[string(name)] {
			return false, fmt.Errorf("no %s in %s matches %.100q", s.kind.noun, listed(s.names), name)
		}
	}
	return false, nil
}
