// Package console is a web console for what pgmill has stored. It shows what waits
// and what has failed, and offers every verb of package admin.
//
// A [Console] is an http.Handler. Mount it on any pattern that ends in a slash:
// all its links are relative, so it need not be told its prefix. It starts no
// goroutine that outlives a request, and holds nothing that needs closing.
package console

import (
	"cmp"
	"context"
	"embed"
	"log/slog"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/failure"
)

// Access is what a user may do.
type Access int

// The levels of access. Any other value grants nothing.
const (
	// None is refused everything.
	None Access = iota
	// Read sees every page.
	Read
	// Write may also retry, cancel, discard, pause and replay.
	Write
)

// User is who makes a request. The zero User has no access.
type User struct {
	// Name is logged with each change, and recorded with a pause.
	Name   string
	Access Access
}

// Config configures a Console. Only Authorize is required.
type Config struct {
	// Authorize says who makes a request. It is called for each one.
	Authorize func(*http.Request) User
	// HidePayload says whether an entry's payload and headers are kept from a user.
	// If it is set, nobody can search in payloads, which would give them away.
	HidePayload func(User, admin.Entry) bool
	// Title tells this database from others, such as "Production".
	Title string
	// Logger gets each change, with who made it. The default is slog's.
	Logger *slog.Logger
}

// Console serves the pages. It is safe for concurrent use.
type Console struct {
	admin   *admin.Admin
	config  Config
	origins *http.CrossOriginProtection
	readers *semaphore.Weighted
	history history
	// patience is how long a change runs before its progress is shown, and how long
	// the question of a replay counts.
	patience time.Duration
}

const (
	// maxReaders is how many pages read at once. The pool may be a service's own.
	maxReaders = 2
	// readTimeout is when a page gives up on the database.
	readTimeout = 15 * time.Second
)

// New returns the console of a's database.
func New(a *admin.Admin, config Config) (*Console, error) {
	if a == nil {
		return nil, failure.Config("admin", "is nil")
	}
	if config.Authorize == nil {
		return nil, failure.Config("Authorize", "is nil; it must say who may read and who may write")
	}
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return &Console{
		admin: a, config: config, origins: http.NewCrossOriginProtection(), readers: semaphore.NewWeighted(maxReaders), patience: time.Second,
	}, nil
}

//go:embed assets templates
var files embed.FS

// The referrer policy is not no-referrer, under which a browser would hide the
// origin of the console's own forms.
var safetyHeaders = map[string]string{
	"Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
	"Cross-Origin-Opener-Policy":   "same-origin",
	"Cross-Origin-Resource-Policy": "same-origin",
	"Referrer-Policy":              "same-origin",
	"X-Content-Type-Options":       "nosniff",
	"X-Frame-Options":              "DENY",
	"Cache-Control":                "no-store",
}

// pages has what reads the database and answers a GET, by the last segment of the path.
var pages = map[string]func(*request, context.Context) error{
	"":         (*request).overview,
	"messages": (*request).messages,
	"message":  (*request).message,
	"payload":  (*request).download,
	"failures": (*request).failures,
	"timers":   (*request).timers,
	"services": (*request).services,
	"replay":   (*request).replayForm,
	"confirm":  (*request).confirm,
}

// ServeHTTP implements http.Handler.
func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	for name, value := range safetyHeaders {
		w.Header().Set(name, value)
	}
	user := c.config.Authorize(r)
	if user.Access != Read && user.Access != Write {
		http.Error(w, "You have no access to this console.", http.StatusForbidden)
		return
	}
	if err := c.origins.Check(r); err != nil {
		http.Error(w, "Changes must come from the console's own pages.", http.StatusForbidden)
		return
	}
	// http.StripPrefix leaves nothing of a prefix that was asked for without its slash.
	if asked, query, _ := strings.Cut(r.RequestURI, "?"); r.URL.Path == "" && !strings.HasSuffix(asked, "/") {
		redirect(w, strings.TrimSuffix("./"+path.Base(asked)+"/?"+query, "?"))
		return
	}
	req := &request{Console: c, w: w, http: r, User: user}
	_, req.Name = path.Split(r.URL.Path)
	if err := req.serve(); err != nil {
		req.fail(err)
	}
	if req.body != nil {
		w.WriteHeader(cmp.Or(req.status, http.StatusOK))
		_, _ = w.Write(req.body) // The browser has gone.
	}
}

func (r *request) serve() (err error) {
	if r.query, err = url.ParseQuery(r.http.URL.RawQuery); err != nil {
		return refuse(http.StatusBadRequest, "The address is malformed: %v.", err)
	}
	isGet := r.http.Method == http.MethodGet || r.http.Method == http.MethodHead
	switch {
	case !r.CanWrite() && (!isGet || r.Name == "confirm" || r.Name == "replay"):
		return refuse(http.StatusForbidden, "You may look, but not change anything.")
	case r.Name == "change" && r.http.Method == http.MethodPost:
		return r.change()
	case r.Name == "change":
		r.w.Header().Set("Allow", "POST")
		return refuse(http.StatusMethodNotAllowed, "Opening an address changes nothing. Use the buttons on the pages.")
	case !isGet:
		r.w.Header().Set("Allow", "GET, HEAD")
		return refuse(http.StatusMethodNotAllowed, "This page can only be read.")
	case assetVersions[r.Name] != "":
		r.w.Header().Set("Cache-Control", "private, max-age=86400")
		http.ServeFileFS(r.w, r.http, files, "assets/"+r.Name)
		return nil
	case pages[r.Name] == nil:
		return refuse(http.StatusNotFound, "There is no such page.")
	}
	return r.read(pages[r.Name])
}

// read waits for a turn, and runs a page. The response is sent after the turn, so
// that a slow browser holds up nobody.
func (r *request) read(page func(*request, context.Context) error) error {
	ctx, cancel := context.WithTimeout(r.http.Context(), readTimeout)
	defer cancel()
	if err := r.readers.Acquire(ctx, 1); err != nil {
		return err
	}
	defer r.readers.Release(1)
	return page(r, ctx)
}

// redirect leaves the address relative. http.Redirect would resolve it against a
// path that may have lost its prefix.
func redirect(w http.ResponseWriter, to string) {
	w.Header().Set("Location", to)
	w.WriteHeader(http.StatusSeeOther)
}
