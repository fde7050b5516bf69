//go:build !race

package transporttest

const deepBacklog = 100_000
