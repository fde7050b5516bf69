package intake

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

// feeder is a subscriber whose subscriptions the test feeds and ends.
type feeder chan *feed

type feed struct {
	ctx      context.Context
	messages chan *message.Message
	end      func()
}

func (f feeder) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	s := &feed{ctx: ctx, messages: make(chan *message.Message)}
	s.end = sync.OnceFunc(func() { close(s.messages) })
	context.AfterFunc(ctx, s.end)
	f <- s
	return s.messages, nil
}

func (feeder) Close() error { return nil }

func (s *feed) deliver(t *testing.T, msg *message.Message) {
	s.messages <- msg
	select {
	case <-msg.Acked():
	case <-msg.Nacked():
		t.Fatal("the message was nacked")
	case <-time.After(time.Minute):
		t.Fatal("the message was never acked")
	}
}

func follow(t *testing.T, in *Intake, source Source) (subscriptions feeder, stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	subscriptions = make(feeder, 8)
	source.Subscriber, source.Topics = subscriptions, []string{"orders"}
	var all Subscriptions
	require.NoError(t, in.Follow(ctx, &all, source))
	stop = func() {
		cancel()
		all.Wait()
	}
	t.Cleanup(stop)
	return subscriptions, stop
}

func TestSubscriptionThatEndsIsRenewed(t *testing.T) {
	pool := migrated(t)
	subscriptions, _ := follow(t, replicaOn(t, pool), Source{})
	first := <-subscriptions
	first.deliver(t, message.NewMessage("a", nil))

	first.end()

	second := <-subscriptions
	second.deliver(t, message.NewMessage("b", nil))
	assert.Equal(t, "ab", idsIn(t, pool, "pgmill.queue"))
}

func TestMessagesThatAreSentAgainAfterARestartAreStored(t *testing.T) {
	pool := migrated(t)
	for range 2 {
		subscriptions, stop := follow(t, replicaOn(t, pool), Source{})
		s := <-subscriptions
		s.deliver(t, message.NewMessage("a", nil))
		s.deliver(t, message.NewMessage("b", nil))
		stop()
	}
	assert.Equal(t, "abab", idsIn(t, pool, "pgmill.queue"))
}

func TestOneReplicaSubscribesAndAnotherTakesOver(t *testing.T) {
	pool := migrated(t)
	proxy, err := testenv.StartProxy(pool.Config().ConnString())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	cutOff, _ := follow(t, replicaOn(t, testenv.Connect(t, proxy.URL())), Source{})
	standby, stop := follow(t, replicaOn(t, pool), Source{})
	first := <-cutOff
	assert.Empty(t, standby)

	proxy.Cut()
	stuck := message.NewMessage("a", nil)
	first.messages <- stuck

	second := <-standby
	<-stuck.Nacked()
	<-first.ctx.Done()
	second.deliver(t, message.NewMessage("a", nil))
	proxy.Resume()
	stop()
	(<-cutOff).deliver(t, message.NewMessage("b", nil))
	assert.Equal(t, "ab", idsIn(t, pool, "pgmill.queue"))
}

func TestEveryReplicaSubscribesIfAsked(t *testing.T) {
	pool := migrated(t)
	for _, id := range []string{"a", "b"} {
		subscriptions, _ := follow(t, replicaOn(t, pool), Source{EveryReplica: true})
		(<-subscriptions).deliver(t, message.NewMessage(id, nil))
	}
	assert.Equal(t, "ab", idsIn(t, pool, "pgmill.queue"))
}

func TestFullQueueStillAcksBeforeTheDeadline(t *testing.T) {
	pool := migrated(t)
	_, err := pool.Exec(t.Context(), `insert into pgmill.queue (service, topic, headers, message) select 'billing', 'orders', '{}', '' from generate_series(1, 5000)`)
	require.NoError(t, err)
	subscriptions, _ := follow(t, replicaOn(t, pool), Source{})
	sent := time.Now()

	(<-subscriptions).deliver(t, message.NewMessage("a", nil))

	assert.GreaterOrEqual(t, time.Since(sent), patience, "it did not pause")
	assert.Equal(t, "a", idsIn(t, pool, "pgmill.queue"))
}

func TestMessageOfNothingReachesNoHandler(t *testing.T) {
	pool := migrated(t)
	subscriptions, _ := follow(t, replicaOn(t, pool), Source{})

	(<-subscriptions).deliver(t, message.NewMessage("", nil))

	assert.Empty(t, idsIn(t, pool, "pgmill.queue"))
	assert.NotEmpty(t, idsIn(t, pool, "pgmill.queue_archive"))
}
