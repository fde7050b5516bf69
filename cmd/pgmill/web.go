package main

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os/user"
	"strconv"
	"strings"
	"time"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/console"
)

type consoleCmd struct {
	Listen       given `default:"127.0.0.1:0" placeholder:"HOST:PORT" help:"A loopback address to listen on. By default it takes a free port."`
	ReadOnly     bool  `help:"Refuse every change."`
	HidePayloads bool  `help:"Show no payloads or headers."`
}

// stopTimeout is how long a change gets to finish its batch once the console is stopped.
const stopTimeout = 30 * time.Second

func (c consoleCmd) Run(ctx context.Context, e *env) error {
	address, err := loopbackAddress(string(c.Listen))
	if err != nil {
		return err
	}
	a, err := e.admin(ctx, quickly)
	if err != nil {
		return err
	}
	e.adoptDeadLetters(ctx, a)
	ui, err := console.New(a, c.config(e))
	if err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	// A browser shares cookies among ports, so each console names its own.
	guard := webGuard{next: ui, token: rand.Text(), cookie: fmt.Sprint("pgmill-token-", listener.Addr().(*net.TCPAddr).Port)}
	link := "http://" + listener.Addr().String() + "/?token=" + guard.token
	if err := e.result(map[string]string{"url": link}, func() { e.say("%s", link) }); err != nil {
		return errors.Join(err, listener.Close())
	}
	e.note("Open this address in a browser. Whoever has it can use the console until you stop it.")

	server := &http.Server{Handler: guard, ReadHeaderTimeout: 10 * time.Second, BaseContext: func(net.Listener) context.Context { return ctx }}
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	stopping, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
	defer cancel()
	err = server.Shutdown(stopping)
	<-failed
	return err
}

func (c consoleCmd) config(e *env) console.Config {
	operator := console.User{Access: console.Write}
	if c.ReadOnly {
		operator.Access = console.Read
	}
	if account, err := user.Current(); err == nil {
		operator.Name = account.Username
	}
	conn := e.pool.Config().ConnConfig
	config := console.Config{
		Authorize: func(*http.Request) console.User { return operator }, // webGuard has let it in.
		Title:     conn.Database + " on " + conn.Host,
		Logger:    forwardCmd{}.logger(e),
	}
	if c.HidePayloads {
		config.HidePayload = func(console.User, admin.Entry) bool { return true }
	}
	return config
}

// loopbackAddress refuses any other, since the token and the payloads travel as plain HTTP.
func loopbackAddress(listen string) (string, error) {
	host, port, err := net.SplitHostPort(listen)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return "", usage("--listen %q is not an address such as 127.0.0.1:7480", listen)
	}
	if host == "" || strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	}
	if !isLoopback(host) {
		return "", usage("--listen %q is not on loopback; reach the console through a tunnel such as ssh -L, or mount package console behind your own login", listen)
	}
	return net.JoinHostPort(host, port), nil
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

// webGuard lets in only those who have the token.
type webGuard struct {
	next          http.Handler
	token, cookie string
}

func (g webGuard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Another site can point its own name at this machine. Any port will do, for a tunnel's sake.
	if !isLoopback((&url.URL{Host: r.Host}).Hostname()) {
		http.Error(w, "The console answers only to localhost and loopback addresses.", http.StatusForbidden)
		return
	}
	if query, err := url.ParseQuery(r.URL.RawQuery); err == nil && g.accepts(query.Get("token")) {
		http.SetCookie(w, &http.Cookie{Name: g.cookie, Value: g.token, Path: "/", HttpOnly: true, SameSite: http.SameSiteStrictMode})
		// The pages must not repeat it in their links.
		query.Del("token")
		r = r.Clone(r.Context())
		r.URL.RawQuery = query.Encode()
	} else if cookie, err := r.Cookie(g.cookie); err != nil || !g.accepts(cookie.Value) {
		http.Error(w, `Open the address that "pgmill console" printed. Its token is new each time.`, http.StatusForbidden)
		return
	}
	g.next.ServeHTTP(w, r)
}

func (g webGuard) accepts(token string) bool {
	return subtle.ConstantTimeCompare([]byte(token), []byte(g.token)) == 1
}
