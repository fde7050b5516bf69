// Package live shows events in a browser as they happen. Any service's forwarder
// announces them with NOTIFY, and any storefront passes them on as server-sent
// events. Nothing is retried: a page that misses one reads the order instead.
package live

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/outboxforwarder"
)

// Announcer is the best-effort destination. It leaves payloads out, since they
// are not for a browser's eyes.
func Announcer(pool *pgxpool.Pool) outboxforwarder.Func {
	return func(ctx context.Context, topic string, msg *message.Message) error {
		note, err := json.Marshal(map[string]string{"name": topic, "orderId": msg.Metadata.Get("aggregateId")})
		if err != nil {
			return err
		}
		_, err = pool.Exec(ctx, `select pg_notify('shop_live', $1)`, string(note))
		return err
	}
}

// Feed is an http.Handler that streams what is announced.
type Feed struct {
	database *pgx.ConnConfig
	logger   watermill.LoggerAdapter

	mu       sync.Mutex
	watchers map[chan string]struct{}
}

// NewFeed returns a feed of the pool's database. It is silent until [Feed.Run].
func NewFeed(pool *pgxpool.Pool, logger watermill.LoggerAdapter) *Feed {
	return &Feed{database: pool.Config().ConnConfig, logger: logger, watchers: map[chan string]struct{}{}}
}

// Run listens on a connection of its own until ctx ends.
func (f *Feed) Run(ctx context.Context) error {
	for {
		err := f.listen(ctx)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Second):
			f.logger.Error("The live feed lost its connection", err, nil)
		}
	}
}

func (f *Feed) listen(ctx context.Context) error {
	conn, err := pgx.ConnectConfig(ctx, f.database)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	if _, err := conn.Exec(ctx, `listen shop_live`); err != nil {
		return err
	}
	for {
		note, err := conn.WaitForNotification(ctx)
		if err != nil {
			return err
		}
		f.mu.Lock()
		for watcher := range f.watchers {
			select {
			case watcher <- note.Payload:
			default: // A slow browser misses it.
			}
		}
		f.mu.Unlock()
	}
}

func (f *Feed) watch() (notes <-chan string, stop func()) {
	watcher := make(chan string, 256)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.watchers[watcher] = struct{}{}
	return watcher, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watchers, watcher)
	}
}

func (f *Feed) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	notes, stop := f.watch()
	defer stop()
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Cache-Control", "no-store")
	for http.NewResponseController(w).Flush() == nil {
		select {
		case note := <-notes:
			fmt.Fprintf(w, "data: %s\n\n", note)
		case <-r.Context().Done():
			return
		}
	}
}
