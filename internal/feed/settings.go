package feed

import (
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	minLease       = 100 * time.Millisecond
	maxConcurrency = 10_000
)

// Check validates the settings that every user of a feed offers.
func Check(concurrency int, lease time.Duration, keyHeader string) error {
	switch {
	case concurrency > maxConcurrency:
		return failure.Config("Concurrency", "%d is above the most, %d", concurrency, maxConcurrency)
	case lease < minLease:
		return failure.Config("Lease", "%v is below the least, %v", lease, minLease)
	case !wire.IsText(keyHeader):
		return failure.Config("KeyHeader", "%.80q is not valid text", keyHeader)
	}
	return nil
}

// KeyIn returns the Table.Key that reads a header from a jsonb column "headers".
func KeyIn(header string) string {
	return `headers->>` + quote(header)
}

// SizeOf estimates the text of a jsonb column without unpacking it, and errs high.
func SizeOf(column string) string {
	return `coalesce(pg_column_size(` + column + `)::bigint * case pg_column_compression(` + column + `) when 'lz4' then 255 when 'pglz' then 100 else 1 end, 0)`
}
