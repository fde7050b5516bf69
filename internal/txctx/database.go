package txctx

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"weak"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// ErrOtherDatabase means that a transaction is not on the database written to.
var ErrOtherDatabase = errors.New("pgmill: the transaction in the context is on another database")

// A database is known by what the server says, because host names, poolers and
// URLs can make one look like two and two like one. Clones share a system
// identifier, so the start time stands in for the server.
const (
	identitySQL = `select extract(epoch from pg_postmaster_start_time())::text || '/' || current_database()`
	identityKey = "pgmill.database"
)

// identities caches the identity of pools, for as long as they live.
var identities sync.Map

// Require returns ErrOtherDatabase unless t is on pool's database. It costs one
// query for each pgx connection or database/sql transaction, and none when
// pgmill began t on that pool.
func (t *Tx) Require(ctx context.Context, pool *pgxpool.Pool) error {
	if t.Pool == pool {
		return nil
	}
	same, err := compare(ctx, t.identity, identityOf(pool))
	if err != nil {
		return fmt.Errorf("pgmill: identify the transaction's database: %w", err)
	}
	if !same {
		known, _ := identityOf(pool)(ctx, false)
		_, name, _ := strings.Cut(known, "/")
		return fmt.Errorf("%w than %q, so they cannot commit together; write to an outbox in the transaction's database, or use pgmill.WithoutTx",
			ErrOtherDatabase, name)
	}
	return nil
}

// SameDatabase reports whether two pools reach one database.
func SameDatabase(ctx context.Context, a, b *pgxpool.Pool) (bool, error) {
	if a == b {
		return true, nil
	}
	return compare(ctx, identityOf(a), identityOf(b))
}

type identify func(ctx context.Context, fresh bool) (string, error)

// compare trusts cached identities only when they agree: a restart changes them.
func compare(ctx context.Context, a, b identify) (bool, error) {
	for _, fresh := range []bool{false, true} {
		first, err := a(ctx, fresh)
		if err != nil {
			return false, err
		}
		second, err := b(ctx, fresh)
		if err != nil || first == second {
			return err == nil, err
		}
	}
	return false, nil
}

func (t *Tx) identity(ctx context.Context, fresh bool) (string, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var perConn map[string]any
	if t.Pgx != nil && t.Pgx.Conn() != nil {
		perConn = t.Pgx.Conn().PgConn().CustomData()
		t.database, _ = perConn[identityKey].(string)
	}
	if t.database == "" || fresh {
		if err := t.QueryRow(ctx, identitySQL).Scan(&t.database); err != nil {
			return "", err
		}
		if perConn != nil {
			perConn[identityKey] = t.database
		}
	}
	return t.database, nil
}

func identityOf(pool *pgxpool.Pool) identify {
	return func(ctx context.Context, fresh bool) (string, error) {
		ref := weak.Make(pool)
		if known, ok := identities.Load(ref); ok && !fresh {
			return known.(string), nil
		}
		// The caller may hold the pool's last connection.
		side := sidepool.Open(pool)
		defer side.Close()
		ctx, cancel := context.WithTimeout(ctx, sidepool.Timeout)
		defer cancel()
		var identity string
		if err := side.QueryRow(ctx, identitySQL).Scan(&identity); err != nil {
			return "", err
		}
		if _, replaced := identities.Swap(ref, identity); !replaced {
			runtime.AddCleanup(pool, func(ref weak.Pointer[pgxpool.Pool]) { identities.Delete(ref) }, ref)
		}
		return identity, nil
	}
}
