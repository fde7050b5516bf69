// Package memo remembers values that are worth making only once for each topic
// or queue, without growing for ever when those are made up on the fly.
package memo

import "sync"

const limit = 4096

// Map is safe for concurrent use. The zero Map is empty.
type Map[K comparable, V any] struct {
	mu     sync.RWMutex
	values map[K]V
}

// Get returns key's value, calling build if there is none. A full Map starts over.
func (m *Map[K, V]) Get(key K, build func() V) V {
	m.mu.RLock()
	value, ok := m.values[key]
	m.mu.RUnlock()
	if ok {
		return value
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if value, ok = m.values[key]; !ok {
		if m.values == nil || len(m.values) >= limit {
			m.values = map[K]V{}
		}
		value = build()
		m.values[key] = value
	}
	return value
}
