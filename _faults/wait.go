package faults

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/pgmill/pgmill/internal/retry"
)

var errGaveUp = errors.New("waited in vain")

// await polls until done reports true. Its errors are taken for a fault in progress.
func await(ctx context.Context, bound time.Duration, what string, done func(context.Context) (bool, error)) error {
	deadline := time.Now().Add(bound)
	// A look that has begun in time may finish.
	bounded, cancel := context.WithTimeout(ctx, bound+patience/4)
	defer cancel()
	for {
		ok, err := done(bounded)
		switch {
		case ok && err == nil:
			return nil
		case time.Now().After(deadline):
			return errors.Join(fmt.Errorf("%w for %s, for %s", errGaveUp, what, bound), err)
		case !retry.Sleep(ctx, pollEvery):
			return context.Cause(ctx)
		}
	}
}

func (r *run) awaitSQL(ctx context.Context, what, query string, args ...any) error {
	return await(ctx, patience, what, func(ctx context.Context) (done bool, err error) {
		err = r.pool.QueryRow(ctx, query, args...).Scan(&done)
		return done, err
	})
}

// exec repeats a statement until it succeeds.
func (r *run) exec(ctx context.Context, statement string, args ...any) error {
	return await(ctx, patience, fmt.Sprintf("%.60q", statement), func(ctx context.Context) (bool, error) {
		_, err := r.pool.Exec(ctx, statement, args...)
		return true, err
	})
}

// awaitNumber waits until a number is enough, for as long as it keeps setting records.
func awaitNumber(ctx context.Context, what string, enough int64, read func(context.Context) (int64, error)) error {
	for best := int64(math.MinInt64); ; {
		err := await(ctx, patience, what, func(ctx context.Context) (bool, error) {
			n, err := read(ctx)
			if err != nil || n <= best {
				return false, err
			}
			best = n
			return true, nil
		})
		if err != nil || best >= enough {
			return err
		}
		retry.Sleep(ctx, pollEvery)
	}
}

// inTurn runs the steps until one fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
