package transport

import (
	"context"

	"github.com/pgmill/pgmill/transport/internal/dispatch"
	"github.com/pgmill/pgmill/transport/internal/sqlroad"
)

func openSQL(ctx context.Context, s site) (carrier, error) {
	consumer, _ := dispatch.Config{}.WithDefaults()
	r, err := sqlroad.Open(ctx, s.pool, s.config.Service, s.config.SQL, consumer, s.logger)
	return oldRoad{road: r, site: s}, err
}
