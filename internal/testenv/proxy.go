package testenv

import (
	"context"
	"errors"
	"net"
	"net/url"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	amqp "github.com/rabbitmq/amqp091-go"
)

// Proxy stands between clients and a server, and makes the network between them fail on demand.
// It never drops bytes from a connection that lives on. Its methods may be called concurrently.
type Proxy struct {
	url              string
	network, address string // the server
	postgres         bool
	listener         net.Listener
	running          sync.WaitGroup

	mu       sync.Mutex // guards what follows; never held while waiting
	links    map[*link]struct{}
	cut      bool
	closed   bool
	silence  chan struct{} // nil while traffic flows; closed by Resume
	delay    time.Duration
	atCommit chan struct{} // nil unless CutAtCommit is waiting for a COMMIT
}

// StartProxy starts a proxy on a free loopback port for a postgres:// or amqp:// URL.
// It reads the traffic, so it refuses a URL that insists on TLS.
func StartProxy(server string) (*Proxy, error) {
	u, err := url.Parse(server)
	if err != nil || !isPostgres(u) && u.Scheme != "amqp" {
		return nil, errors.New("the proxy needs a postgres:// or amqp:// URL")
	}
	p := &Proxy{postgres: isPostgres(u), links: map[*link]struct{}{}}
	if p.network, p.address, err = p.locate(server); err != nil {
		return nil, err
	}
	if p.listener, err = listen(); err != nil {
		return nil, err
	}
	u.Host = p.listener.Addr().String()
	if p.postgres {
		if u.RawQuery = withoutParameters(u.RawQuery, "host", "port", "sslmode"); u.RawQuery != "" {
			u.RawQuery += "&"
		}
		u.RawQuery += "sslmode=disable"
	}
	p.url = u.String()
	p.running.Go(p.accept)
	return p, nil
}

func (p *Proxy) locate(server string) (network, address string, err error) {
	if !p.postgres {
		uri, err := amqp.ParseURI(server)
		return "tcp", net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port)), err
	}
	config, err := pgconn.ParseConfig(server)
	if err != nil {
		return "", "", err
	}
	if requiresTLS(config) {
		return "", "", errors.New("the proxy cannot carry a connection that requires TLS")
	}
	network, address = pgconn.NetworkAddress(config.Host, config.Port)
	return network, address, nil
}

// URL returns the server's URL, through the proxy.
func (p *Proxy) URL() string { return p.url }

// Cut closes every connection, and closes new ones as they come until Resume.
// For a passing fault, call Resume straight after.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut = true
	for l := range p.links {
		l.close()
	}
}

// Silence holds back all traffic until Resume, like a frozen server. Connections stay open and
// new ones are accepted, but neither side hears anything, not even that the other has gone.
func (p *Proxy) Silence() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.silence == nil {
		p.silence = make(chan struct{})
	}
}

// Resume ends Cut and Silence. What Silence held back is delivered.
func (p *Proxy) Resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut = false
	if p.silence != nil {
		close(p.silence)
		p.silence = nil
	}
}

// SetDelay adds d to every round trip from now on, by delaying what the server sends.
// It adds latency without limiting throughput.
func (p *Proxy) SetDelay(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.delay = d
}

// CutAtCommit cuts the next Postgres connection that sends a COMMIT statement, once: the server
// gets the statement and the client never gets the reply. Statements that commit implicitly do
// not count. The channel is closed when it happens, which may be before the server has committed.
func (p *Proxy) CutAtCommit() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.atCommit == nil {
		p.atCommit = make(chan struct{})
	}
	return p.atCommit
}

// Close cuts every connection and stops the proxy. It may be called more than once.
func (p *Proxy) Close() (err error) {
	p.mu.Lock()
	if !p.closed {
		p.closed, err = true, p.listener.Close()
	}
	p.mu.Unlock()
	p.Cut()
	p.running.Wait()
	return err
}

func (p *Proxy) accept() {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.running.Go(func() { p.serve(client) })
	}
}

func (p *Proxy) serve(client net.Conn) {
	ctx, cancel := context.WithCancel(context.Background())
	l := &link{proxy: p, client: client, cancel: cancel}
	defer l.close()
	if !p.admit(l) {
		return
	}
	l.run(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.links, l)
}

func (p *Proxy) admit(l *link) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cut || p.closed {
		return false
	}
	p.links[l] = struct{}{}
	return true
}

func (p *Proxy) currentDelay() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.delay
}

// waitOutSilence reports whether the link is still wanted.
func (p *Proxy) waitOutSilence(ctx context.Context) bool {
	p.mu.Lock()
	silence := p.silence
	p.mu.Unlock()
	if silence != nil {
		select {
		case <-silence:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// takeCommitCut reports whether a cut was waiting for a COMMIT, and uses it up.
func (p *Proxy) takeCommitCut() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.atCommit == nil {
		return false
	}
	close(p.atCommit)
	p.atCommit = nil
	return true
}
