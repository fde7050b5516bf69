package testenv

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBrokerKeepsDurableQueuesThroughRestartAndKill(t *testing.T) {
	t.Parallel()
	broker, err := StartRabbitMQ(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, broker.Close()) })
	proxy, err := StartProxy(broker.URL())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	channel := func() *amqp.Channel {
		conn, err := amqp.Dial(proxy.URL())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		channel, err := conn.Channel()
		require.NoError(t, err)
		return channel
	}
	before := channel()
	_, err = before.QueueDeclare("orders", true, false, false, false, nil)
	require.NoError(t, err)

	require.NoError(t, broker.Restart(t.Context()))
	Eventually(t, "the restart to end the old connection", before.IsClosed)
	require.NoError(t, broker.Kill())
	_, err = amqp.Dial(broker.URL())
	require.Error(t, err)
	require.NoError(t, broker.Start(t.Context()))
	_, err = channel().QueueDeclarePassive("orders", true, false, false, false, nil)
	require.NoError(t, err)

	require.NoError(t, broker.Close())
	assert.NoDirExists(t, broker.dir.path)
}
