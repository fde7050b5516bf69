// Package pgerr reads the errors of pgmill's own statements. A handler's errors
// are never judged by it, since they may come from any database.
package pgerr

import (
	"errors"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgmill/pgmill/internal/failure"
)

// Code returns the SQLSTATE of a Postgres error, or "".
func Code(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr != nil {
		return pgErr.Code
	}
	return ""
}

// IsOutage reports whether err is marked as an outage, or is Postgres being
// unreachable, shutting down, read-only after a failover, or out of a resource.
// PgBouncer reports a server that is down as a protocol violation, which is
// among the connection exceptions.
func IsOutage(err error) bool {
	if failure.IsOutage(err) || errors.As(err, new(*pgconn.ConnectError)) || errors.Is(err, pgconn.ErrConnClosed) {
		return true
	}
	code := Code(err)
	return pgerrcode.IsConnectionException(code) || pgerrcode.IsInsufficientResources(code) ||
		pgerrcode.IsOperatorIntervention(code) && code != pgerrcode.QueryCanceled || code == pgerrcode.ReadOnlySQLTransaction
}
