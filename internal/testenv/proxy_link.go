package testenv

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"time"
)

// A link is one client's connection through a [Proxy].
type link struct {
	proxy  *Proxy
	client net.Conn
	cancel context.CancelFunc
	muted  atomic.Bool // the client has been cut off at a COMMIT
}

// A chunk is bytes from the server, and when the client may have them.
type chunk struct {
	data []byte
	due  time.Time
}

func (l *link) close() {
	l.cancel()
	_ = l.client.Close()
}

func (l *link) run(ctx context.Context) {
	dialer := net.Dialer{Timeout: patience}
	server, err := dialer.DialContext(ctx, l.proxy.network, l.proxy.address)
	if err != nil {
		l.proxy.waitOutSilence(ctx)
		return
	}
	replies := make(chan chunk, 1024)
	var pumps sync.WaitGroup
	pumps.Go(func() { l.forwardRequests(ctx, server) })
	pumps.Go(func() { l.readReplies(ctx, server, replies) })
	pumps.Go(func() { l.deliverReplies(ctx, replies) })
	<-ctx.Done()
	_ = server.Close()
	pumps.Wait()
}

func (l *link) forwardRequests(ctx context.Context, server net.Conn) {
	// Close one way only, so that the server still reads all that it was sent.
	defer server.(interface{ CloseWrite() error }).CloseWrite() //nolint:errcheck // It may have gone.
	commits := commitWatcher{prepared: map[string]bool{}}
	buffer := make([]byte, 32<<10)
	for {
		n, err := l.client.Read(buffer)
		if !l.proxy.waitOutSilence(ctx) || err != nil {
			return
		}
		cut := l.proxy.postgres && commits.sees(buffer[:n]) && l.proxy.takeCommitCut()
		l.muted.Store(cut)
		if _, err := server.Write(buffer[:n]); err != nil {
			return
		}
		if cut {
			_ = l.client.Close()
			return
		}
	}
}

func (l *link) readReplies(ctx context.Context, server net.Conn, replies chan<- chunk) {
	defer close(replies)
	buffer := make([]byte, 32<<10)
	for {
		n, err := server.Read(buffer)
		if err != nil {
			return
		}
		select {
		case replies <- chunk{bytes.Clone(buffer[:n]), time.Now().Add(l.proxy.currentDelay())}:
		case <-ctx.Done():
			return
		}
	}
}

func (l *link) deliverReplies(ctx context.Context, replies <-chan chunk) {
	defer l.close()
	for reply := range replies {
		select {
		case <-time.After(time.Until(reply.due)):
		case <-ctx.Done():
		}
		if !l.proxy.waitOutSilence(ctx) {
			return
		}
		if l.muted.Load() {
			continue
		}
		if _, err := l.client.Write(reply.data); err != nil && !l.muted.Load() {
			return
		}
	}
	l.proxy.waitOutSilence(ctx)
}

var commitStatement = regexp.MustCompile(`(?i)(^|;)\s*commit\s*(;|$)`)

// A commitWatcher follows what a Postgres client sends, to find the moment when a COMMIT is
// complete: a simple query, or a bound statement followed by a Sync.
type commitWatcher struct {
	pending  []byte          // the start of a message
	started  bool            // the startup message, which has no type byte, has passed
	prepared map[string]bool // whether each prepared statement is a COMMIT
	bound    bool            // a COMMIT is waiting for its Sync
}

// sees takes the next bytes of the stream and reports whether they complete a COMMIT.
func (w *commitWatcher) sees(data []byte) (commit bool) {
	if !w.started {
		w.started, w.pending = true, []byte{0}
	}
	w.pending = append(w.pending, data...)
	for len(w.pending) >= 5 {
		end := 1 + max(4, int(binary.BigEndian.Uint32(w.pending[1:])))
		if len(w.pending) < end {
			break
		}
		commit = w.completes(w.pending[0], w.pending[5:end]) || commit
		w.pending = w.pending[end:]
	}
	return commit
}

func (w *commitWatcher) completes(kind byte, body []byte) (commit bool) {
	first, rest, _ := bytes.Cut(body, []byte{0})
	second, _, _ := bytes.Cut(rest, []byte{0})
	switch kind {
	case 'Q': // Query: SQL
		commit = commitStatement.Match(first)
	case 'P': // Parse: statement, SQL
		w.prepared[string(first)] = commitStatement.Match(second)
	case 'B': // Bind: portal, statement
		w.bound = w.bound || w.prepared[string(second)]
	case 'S': // Sync
		commit, w.bound = w.bound, false
	}
	return commit
}
