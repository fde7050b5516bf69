//go:build race

package transporttest

// The full size is too slow under the race detector, so `make test` runs it without.
const deepBacklog = 10_000
