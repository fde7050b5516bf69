package intentstore_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

const childGrace = 1500 * time.Millisecond

func init() { testenv.RegisterChild("worker", worker) }

// worker handles commands, and stops at the point that its second argument names
// until it gets SIGUSR1. A third argument is a schedule for it to declare.
func worker(args []string) error {
	ctx, point := context.Background(), args[1]
	proceed := make(chan os.Signal, 1)
	signal.Notify(proceed, syscall.SIGUSR1)
	reach := func(here string, msg *message.Message) {
		if fmt.Println(here, msg.UUID); strings.HasPrefix(point, here) {
			<-proceed
		}
	}
	pool, err := pgxpool.New(ctx, args[0])
	if err != nil {
		return err
	}
	config := intentstore.Config{Grace: childGrace, RetryDelay: time.Millisecond}
	if point == "nowhere" {
		config.Grace = never
	}
	r, err := intentstore.NewRunner(pool, config, watermill.NewStdLogger(false, false))
	if err != nil {
		return err
	}
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	around := func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			reach("before", msg)
			defer reach("after", msg)
			return next(msg)
		}
	}
	router.AddConsumerHandler("handler", topic, r, r.Handler(func(msg *message.Message) error {
		err := apply(msg)
		reach("during", msg)
		switch point {
		case "during, then fail":
			return errBoom
		case "during, then wait":
			<-msg.Context().Done()
			fmt.Println("cancelled:", context.Cause(msg.Context()))
			return errors.Join(err, msg.Context().Err())
		}
		return err
	})).AddMiddleware(around)
	if len(args) > 2 {
		if err := r.Schedule(recurring(args[2], "")); err != nil {
			return err
		}
	}
	fmt.Println("ready")
	return router.Run(ctx)
}

func TestKillBeforeDuringOrAfterTheHandlerGivesOneEffect(t *testing.T) {
	t.Parallel()
	for point, attempts := range map[string]int{"before": 1, "during": 2, "after": 0} {
		t.Run(point, func(t *testing.T) {
			t.Parallel()
			w, g := newWorld(t), newGate()
			w.dispatch(w.runner(intentstore.Config{}), "x", "a", "b")
			child := testenv.StartChild(t, "worker", w.url, point)
			child.WaitLine(point + " a")
			child.Kill()

			w.serve(intentstore.Config{Grace: childGrace}, g.only("a"))
			if attempts > 0 {
				receive(t, g.reached)
				assert.Equal(t, attempts, w.await("a", intentstore.Running).Attempts, "only a hand-over that ran uses an attempt")
			}
			g.open()
			w.drained()
			assert.Equal(t, []string{"a", "b"}, w.effects())
		})
	}
}

func TestCommandThatKillsItsProcessIsKeptAfterThreeAttempts(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.record("a")
	for range 3 {
		child := testenv.StartChild(t, "worker", w.url, "during")
		child.WaitLine("during a")
		child.Kill()
	}
	w.serve(intentstore.Config{Grace: childGrace}, apply)
	assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "lease ran out")
	w.awaitLogged("Intent is kept")
	assert.Empty(t, w.effects())
}

func TestWorkerWhoseLeaseLapsedCannotFailRenewOrComplete(t *testing.T) {
	t.Parallel()
	for _, point := range []string{"during, then complete", "during, then fail", "during, then wait"} {
		for _, finished := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s, finished %t", point, finished), func(t *testing.T) {
				t.Parallel()
				w, g := newWorld(t), newGate()
				w.record("a")
				child := testenv.StartChild(t, "worker", w.url, point)
				child.WaitLine("during a")
				child.Pause()
				stale := w.await("a", intentstore.Running).HandOver()

				w.serve(intentstore.Config{Grace: 2 * childGrace}, g.apply)
				receive(t, g.reached)
				current := w.await("a", intentstore.Running)
				if finished {
					g.open()
					w.drained()
				}
				child.Resume()
				child.Signal(syscall.SIGUSR1)
				child.WaitLine("after a")
				assert.Contains(t, child.Output(), "Dropped the outcome of a hand-over that is over")
				if point == "during, then wait" {
					assert.Contains(t, child.Output(), "cancelled: pgmill: the lease was lost")
				}
				renewed, err := w.store.TryRenew(t.Context(), stale)
				require.NoError(t, err)
				assert.False(t, renewed)

				if !finished {
					now := w.await("a", intentstore.Running)
					attempts := 1
					// A failure counts, unless the worker has already noticed that its lease is lost.
					if point == "during, then fail" && !strings.Contains(child.Output(), "attempt_returned=true") {
						attempts++
					}
					assert.Equal(t, []any{current.ClaimedAt, attempts, ""}, []any{now.ClaimedAt, now.Attempts, now.LastFailure})
					assert.Empty(t, w.effects())
					g.open()
				}
				w.awaitGone("a")
				assert.Equal(t, []string{"a"}, w.effects())
			})
		}
	}
}

func TestTwoResumersNeverRunOneClaimTwice(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	children := []*testenv.Child{testenv.StartChild(t, "worker", w.url, "nowhere"), testenv.StartChild(t, "worker", w.url, "nowhere")}
	runs := func(child int) int { return strings.Count(children[child].Output(), "during ") }
	var ids []string
	testenv.Eventually(t, "both to have had a good share", func() bool {
		round := numbered(fmt.Sprint(len(ids), "-"), 100)
		w.record(round...)
		ids = append(ids, round...)
		w.drained()
		return min(runs(0), runs(1)) >= 100
	})
	for _, child := range children {
		child.Kill()
	}
	assert.ElementsMatch(t, ids, w.effects())
	assert.Equal(t, len(ids), runs(0)+runs(1))
}
