package entries

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgmill/pgmill/internal/pgerr"
)

// ErrUnreadable matches the error of one part of a database, after which a call went on.
var ErrUnreadable = errors.New("admin: a table cannot be read")

// partError is why a part of a database could not be read or changed. An empty
// store or place stands for all.
type partError struct {
	store         Store
	schema, place string
	error
}

func (e partError) Unwrap() error        { return e.error }
func (e partError) Is(target error) bool { return target == ErrUnreadable }

// Hides reports whether err is that of a part which may have entries of a place.
func Hides(err error, store Store, schemaName, place string) bool {
	e, ok := errors.AsType[partError](err)
	return ok && cmp.Or(e.store, store) == store && e.schema == schemaName && cmp.Or(e.place, place) == place
}

// failed names the table in its error.
func (t *table) failed(ctx context.Context, err error) error {
	if err = fmt.Errorf("%s: %w", t.title, err); isGeneral(ctx, err) {
		return err
	}
	return partError{t.store, t.schema, t.onlyPlace, err}
}

// isGeneral reports whether an error is the call's or the database's, and not one table's.
func isGeneral(ctx context.Context, err error) bool {
	return err != nil && (ctx.Err() != nil || pgerr.IsOutage(err) || pgconn.Timeout(err) || errors.As(err, new(beginError)))
}

// beginError is the failure to begin a transaction.
type beginError struct{ error }

func (e beginError) Unwrap() error { return e.error }
