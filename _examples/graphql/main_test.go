package main

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	genqlient "github.com/Khan/genqlient/graphql"
	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/_examples/internal/exampletest"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

// socket is the WebSocket that genqlient's client asks its user for.
type socket struct{ conn *websocket.Conn }

func (s *socket) DialContext(ctx context.Context, url string, header http.Header) (_ genqlient.WSConn, err error) {
	//nolint:bodyclose // Dial closes it.
	s.conn, _, err = websocket.Dial(ctx, url, &websocket.DialOptions{Subprotocols: header.Values("Sec-WebSocket-Protocol")})
	return s, err
}

func (s *socket) Close() error { return s.conn.CloseNow() }

func (s *socket) WriteMessage(kind int, data []byte) error {
	return s.conn.Write(context.Background(), websocket.MessageType(kind), data)
}

func (s *socket) ReadMessage() (int, []byte, error) {
	kind, data, err := s.conn.Read(context.Background())
	return int(kind), data, err
}

// watch subscribes to the price of rye, and returns a function that waits for the next update.
func watch(t *testing.T, address string) (next func() string) {
	connection := &socket{}
	client := genqlient.NewClientUsingWebSocket("ws://"+address, connection)
	ended, err := client.Start(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = connection.Close() // The replica may have closed it first.
		<-ended
	})
	updates := make(chan string, 16)
	_, err = client.Subscribe(&genqlient.Request{Query: `subscription { watchPrice(sku: "rye") }`}, updates,
		func(_ any, update json.RawMessage) error {
			updates <- string(update)
			return nil
		})
	require.NoError(t, err)
	return func() string {
		select {
		case update := <-updates:
			return update
		case <-time.After(time.Minute):
			return `"no update"`
		}
	}
}

func setPrice(t *testing.T, address, sku string, cents int) error {
	defer http.DefaultClient.CloseIdleConnections()
	return genqlient.NewClient("http://"+address, nil).MakeRequest(t.Context(), &genqlient.Request{
		Query:     `mutation ($sku: String!, $cents: Int!) { setPrice(sku: $sku, cents: $cents) }`,
		Variables: map[string]any{"sku": sku, "cents": cents},
	}, &genqlient.Response{})
}

func TestSubscribersOnBothReplicasSeeEachCommittedChange(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	replicas := []*testenv.Child{exampletest.Start(t, pool, "127.0.0.1:0"), exampletest.Start(t, pool, "127.0.0.1:0")}
	var addresses []string
	var subscribers []func() string
	for _, replica := range replicas {
		address := strings.TrimPrefix(replica.WaitLine("serving"), "serving GraphQL on ")
		addresses, subscribers = append(addresses, address), append(subscribers, watch(t, address))
	}
	allSee := func(price string) {
		t.Helper()
		for _, next := range subscribers {
			require.JSONEq(t, `{"data": {"watchPrice": `+price+`}}`, next())
		}
	}
	allSee("null")

	require.NoError(t, setPrice(t, addresses[0], "rye", 290))
	allSee("290")

	assert.ErrorContains(t, setPrice(t, addresses[0], "rye", -1), "prices_cents_check")
	require.NoError(t, setPrice(t, addresses[0], "oats", 190))
	require.NoError(t, setPrice(t, addresses[1], "rye", 310))
	allSee("310")

	exampletest.Stop(t, replicas[0])
	subscribers = subscribers[1:]
	require.NoError(t, setPrice(t, addresses[1], "rye", 330))
	allSee("330")
	exampletest.Stop(t, replicas[1])
}
