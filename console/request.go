package console

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"html/template"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
)

// request is one request with its response. Templates get it as their dot.
type request struct {
	*Console
	w     http.ResponseWriter
	http  *http.Request
	query url.Values
	// The response, unless it has been written already.
	status int
	body   []byte

	User User
	// Name is the last segment of the path.
	Name    string
	Heading string
	// Live has the browser keep the page up to date.
	Live bool
	// Notice is the outcome of the change that led here.
	Notice string
	// Warnings name the parts of the database that could not be read.
	Warnings []string
	// Page is what the page's own template shows.
	Page any
}

var templates = template.Must(template.New("").Funcs(funcs).ParseFS(files, "templates/*.html"))

// assetVersions has a checksum of each asset, so that a browser can keep it until an upgrade.
var assetVersions = func() map[string]string {
	versions := map[string]string{}
	assets, _ := fs.ReadDir(files, "assets") // Reading what is embedded cannot fail.
	for _, asset := range assets {
		content, _ := files.ReadFile("assets/" + asset.Name())
		versions[asset.Name()] = fmt.Sprintf("%x", crc32.ChecksumIEEE(content))
	}
	return versions
}()

func (r *request) CanWrite() bool { return r.User.Access == Write }

func (r *request) Title() string { return r.config.Title }

// Param returns a parameter of the address.
func (r *request) Param(name string) string { return r.query.Get(name) }

// Here returns the page's own address.
func (r *request) Here() string { return address(r.Name, r.query) }

// show makes a page the response.
func (r *request) show(name, heading string, page any) error {
	r.Heading, r.Page, r.Notice = heading, page, r.takeNotice()
	var body bytes.Buffer
	if err := templates.ExecuteTemplate(&body, name+".html", r); err != nil {
		return err
	}
	r.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	r.body = body.Bytes()
	return nil
}

// noticeCookie carries a change's outcome to the next page. It names no path, so
// the browser keeps it to the console's prefix.
const noticeCookie = "pgmill-notice"

func (r *request) leaveNotice(text string, seconds int) {
	http.SetCookie(r.w, &http.Cookie{Name: noticeCookie, Value: url.QueryEscape(text), MaxAge: seconds, HttpOnly: true, SameSite: http.SameSiteStrictMode})
}

func (r *request) takeNotice() string {
	cookie, err := r.http.Cookie(noticeCookie)
	if err != nil || r.http.Header.Get("Pgmill-Background") != "" {
		return ""
	}
	r.leaveNotice("", -1)
	text, _ := url.QueryUnescape(cookie.Value) // A damaged notice is none.
	return text
}

// warn shows errors above the page.
func (r *request) warn(errs ...error) {
	for _, err := range errs {
		if text := explain(err); !slices.Contains(r.Warnings, text) {
			r.Warnings = append(r.Warnings, text)
		}
	}
}

// partly takes the error of a call that returns what it could read. It returns
// the error only if the page cannot go on.
func (r *request) partly(err error) error {
	if err == nil || isDown(err) {
		return err
	}
	r.warn(err)
	return nil
}

// refusal is an error that is the request's fault.
type refusal struct {
	status int
	text   string
}

func (e refusal) Error() string { return e.text }

func refuse(status int, format string, args ...any) error {
	return refusal{status, fmt.Sprintf(format, args...)}
}

func isDown(err error) bool {
	return pgerr.IsOutage(err) || errors.As(err, new(net.Error)) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.DeadlineExceeded)
}

// trouble is the page for an error.
type trouble struct {
	Text string
	Down bool
	// Partial says what a failed change had done by then.
	Partial string
}

func (r *request) fail(err error) {
	page, heading := trouble{Text: explain(err)}, ""
	if p, ok := errors.AsType[partial](err); ok {
		page.Partial = p.done
	}
	refused, isRefusal := errors.AsType[refusal](err)
	switch {
	case isRefusal:
		r.status = refused.status
	case errors.Is(err, admin.ErrNotFound):
		r.status = http.StatusNotFound
	case errors.Is(err, failure.ErrConfig):
		r.status = http.StatusBadRequest
	case errors.Is(err, admin.ErrServed):
		r.status = http.StatusConflict
	case isDown(err):
		r.status, heading, page.Down = http.StatusServiceUnavailable, "The database does not answer", true
	default:
		r.status, heading = http.StatusInternalServerError, "That did not work"
	}
	heading = cmp.Or(heading, map[int]string{http.StatusNotFound: "Not found", http.StatusForbidden: "Not allowed"}[r.status], "That cannot be done")
	r.Live = page.Down && r.Name != "change" && r.Name != "payload" && r.Name != "confirm"
	if err := r.show("trouble", heading, page); err != nil {
		http.Error(r.w, explain(err), http.StatusInternalServerError)
	}
}

// explain returns an error's text without the prefixes that are meant for programmers.
func explain(err error) string {
	return reason(strings.NewReplacer(failure.ErrConfig.Error()+": ", "", admin.ErrNotFound.Error()+": ", "").Replace(err.Error()))
}
