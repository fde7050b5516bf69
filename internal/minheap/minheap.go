// Package minheap is a priority queue that, unlike container/heap, does not
// allocate for each value.
package minheap

// Heap holds values by rank, lowest first. The zero Heap is empty.
type Heap[T any] struct{ nodes []node[T] }

type node[T any] struct {
	rank  int64
	value T
}

// Len returns the number of values.
func (h *Heap[T]) Len() int { return len(h.nodes) }

// Peek returns the value of lowest rank, which must exist.
func (h *Heap[T]) Peek() (int64, T) { return h.nodes[0].rank, h.nodes[0].value }

// Push adds a value.
func (h *Heap[T]) Push(rank int64, value T) {
	h.nodes = append(h.nodes, node[T]{rank, value})
	for i := len(h.nodes) - 1; i > 0 && rank < h.nodes[(i-1)/2].rank; i = (i - 1) / 2 {
		h.nodes[i], h.nodes[(i-1)/2] = h.nodes[(i-1)/2], h.nodes[i]
	}
}

// Pop removes and returns the value of lowest rank, which must exist.
func (h *Heap[T]) Pop() (int64, T) {
	top, last := h.nodes[0], len(h.nodes)-1
	h.nodes[0], h.nodes[last] = h.nodes[last], node[T]{}
	h.nodes = h.nodes[:last]
	for i, child := 0, 1; child < last; i, child = child, 2*child+1 {
		if child+1 < last && h.nodes[child+1].rank < h.nodes[child].rank {
			child++
		}
		if h.nodes[i].rank <= h.nodes[child].rank {
			break
		}
		h.nodes[i], h.nodes[child] = h.nodes[child], h.nodes[i]
	}
	return top.rank, top.value
}
