package transport

import (
	"context"

	"github.com/pgmill/pgmill/transport/internal/sqllog"
)

// SQLConfig configures the sql transport: Schema, Lease, Retention and MaxMessageBytes.
type SQLConfig = sqllog.Config

func openSQL(ctx context.Context, s site) (carrier, error) {
	return sqllog.Open(ctx, s.pool, s.intake(), s.config.SQL)
}
