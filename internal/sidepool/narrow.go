package sidepool

import "math/rand/v2"

// maxRefusals bounds the work of Narrow when most items are refused.
const maxRefusals = 32

// Narrow finds the items that make a statement fail, so that the others get
// through. It calls try with all the items, and again with each half of whatever
// is refused. It returns those that were refused alone, or that it did not get
// to. The halves go in random order, so that repeated calls reach every item.
func Narrow[E any](items []E, try func([]E) (refused bool)) (left []E) {
	refusals := 0
	var visit func([]E)
	visit = func(part []E) {
		if refusals < maxRefusals && !try(part) {
			return
		}
		if refusals = min(refusals+1, maxRefusals); len(part) == 1 || refusals == maxRefusals {
			left = append(left, part...)
			return
		}
		halves, first := [2][]E{part[:len(part)/2], part[len(part)/2:]}, rand.IntN(2)
		visit(halves[first])
		visit(halves[1-first])
	}
	if len(items) > 0 {
		visit(items)
	}
	return left
}
