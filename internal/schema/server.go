package schema

import (
	"context"
	"errors"
	"fmt"
)

// oldestServer is the first version with pg_column_compression.
const oldestServer = 14

// CheckServer returns errors.ErrUnsupported, with the cause, for a database that
// pgmill cannot work with. In any encoding but UTF8, some text cannot be stored
// or does not come back as it was sent.
func CheckServer(ctx context.Context, db Querier) error {
	const query = `select current_setting('server_version_num')::int / 10000,
		current_setting('server_encoding'), current_setting('client_encoding')`
	var version int
	var stored, sent string
	switch err := db.QueryRow(ctx, query).Scan(&version, &stored, &sent); {
	case err != nil:
		return fmt.Errorf("pgmill: ask the database for its version: %w", err)
	case version < oldestServer:
		return fmt.Errorf("pgmill: %w: the server runs Postgres %d; upgrade it to %d or later", errors.ErrUnsupported, version, oldestServer)
	case stored != "UTF8":
		return fmt.Errorf("pgmill: %w: the database's encoding is %s; use one created with ENCODING 'UTF8'", errors.ErrUnsupported, stored)
	case sent != "UTF8":
		return fmt.Errorf("pgmill: %w: the client encoding is %s; connect with client_encoding=UTF8", errors.ErrUnsupported, sent)
	}
	return nil
}
