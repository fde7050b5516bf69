package sqlroad

import (
	"maps"
	"slices"
	"sync"
)

// position is how far a service has come in a topic: it is done with every
// message up to offset but those pending.
type position struct {
	topic   string
	offset  int64
	pending []int64
}

// progress follows a session through the log. Any snapshot of it is safe to
// save, because a message becomes pending in the step that moves past it.
type progress struct {
	mu     sync.Mutex
	topics map[string]*topicProgress
	// inherited lists, in order, what an earlier session left pending and this
	// one has yet to read.
	inherited []int64
}

type topicProgress struct {
	offset         int64
	pending        map[int64]struct{}
	changes, saved int
}

func newProgress() *progress { return &progress{topics: map[string]*topicProgress{}} }

func (p *progress) resume(at position) {
	t := &topicProgress{offset: at.offset, pending: map[int64]struct{}{}}
	for _, offset := range at.pending {
		t.pending[offset] = struct{}{}
	}
	p.topics[at.topic] = t
	p.inherited = append(p.inherited, at.pending...)
	slices.Sort(p.inherited)
}

// next returns where to read on, with up to limit inherited offsets.
func (p *progress) next(limit int) (topics []string, offsets, inherited []int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for topic, t := range p.topics {
		topics, offsets = append(topics, topic), append(offsets, t.offset)
	}
	return topics, offsets, slices.Clone(p.inherited[:min(limit, len(p.inherited))])
}

// read moves past a message, which is pending if it is this service's.
func (p *progress) read(topic string, offset int64, ours bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.topics[topic]
	t.offset = max(t.offset, offset)
	t.changes++
	if ours {
		t.pending[offset] = struct{}{}
	}
	for len(p.inherited) > 0 && p.inherited[0] <= offset {
		if p.inherited[0] < offset {
			p.dropLocked(p.inherited[0]) // Somebody deleted it from the log.
		}
		p.inherited = p.inherited[1:]
	}
}

// vanished forgets inherited offsets that a read did not find.
func (p *progress) vanished(offsets []int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, offset := range offsets {
		p.dropLocked(offset)
	}
	p.inherited = p.inherited[len(offsets):]
}

func (p *progress) dropLocked(offset int64) {
	for _, t := range p.topics {
		delete(t.pending, offset)
		t.changes++
	}
}

func (p *progress) done(topic string, offset int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.topics[topic]
	delete(t.pending, offset)
	t.changes++
}

// unsaved returns the positions that have changed, and a function to call once
// they are saved.
func (p *progress) unsaved() (positions []position, saved func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	seen := map[*topicProgress]int{}
	for topic, t := range p.topics {
		if t.changes != t.saved {
			seen[t] = t.changes
			positions = append(positions, position{topic, t.offset, slices.AppendSeq([]int64{}, maps.Keys(t.pending))})
		}
	}
	return positions, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		for t, changes := range seen {
			t.saved = changes
		}
	}
}
