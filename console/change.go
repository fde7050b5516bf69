package console

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/pgmill/pgmill/admin"
)

// change is something that a user with write access can do. The address names it
// in the parameter "do". A GET of "confirm" asks, and a POST to "change" does it.
type change struct {
	// ask says what it would do. It is nil for a change that is undone as easily.
	ask func(context.Context) (question, error)
	run func(ctx context.Context, progress func(admin.Result)) (admin.Result, error)
	// outcome puts a result into words.
	outcome func(admin.Result) string
	// destroys means that it is refused unless it comes from its question.
	destroys bool
}

// question is what a user sees before a change.
type question struct {
	Heading, Text string
	// Yes labels the button. It is empty if there is nothing to do.
	Yes string
	// Terms say what is chosen, and Examples are the first of it.
	Terms    []term
	Examples []admin.Entry
	More     bool
	// pinned are parameters that keep the change to what was counted.
	pinned []string

	URL    string
	Danger bool
	// Again says that the user has answered already, but that more matches by now.
	Again bool
}

// errGrown means that more entries match than the user agreed to delete.
var errGrown = errors.New("more messages match than were confirmed")

// partial is the error of a change that got some way.
type partial struct {
	error
	done string
}

func (p partial) Unwrap() error { return p.error }

func (r *request) confirm(ctx context.Context) error {
	c, err := r.parseChange()
	if err != nil {
		return err
	}
	if c.ask == nil {
		return refuse(http.StatusBadRequest, "This change asks no question.")
	}
	q, err := c.ask(ctx)
	if err != nil {
		return err
	}
	q.URL = address("change", set(maps.Clone(r.query), append(q.pinned, "confirmed", "yes")...))
	q.Danger, q.Again = c.destroys, r.status == http.StatusConflict
	return r.show("confirm", q.Heading, q)
}

// Back returns the page that a change was started from. It is always one of the console's.
func (r *request) Back() string {
	name, query, _ := strings.Cut(strings.TrimPrefix(r.Param("back"), "./"), "?")
	q, err := url.ParseQuery(query)
	if err != nil || pages[name] == nil {
		return "./"
	}
	return address(name, q)
}

// change runs within its request, so it needs no state that other replicas would
// lack. If the user leaves, it stops after the batch in hand.
func (r *request) change() error {
	c, err := r.parseChange()
	if err != nil {
		return err
	}
	if c.destroys && r.Param("confirmed") == "" {
		return refuse(http.StatusBadRequest, "This change must be confirmed first.")
	}
	// A server's WriteTimeout is meant for quicker requests. Not every server can lift it.
	_ = http.NewResponseController(r.w).SetWriteDeadline(time.Time{})
	shown, streaming := time.Now(), false
	result, err := c.run(r.http.Context(), func(sofar admin.Result) {
		if time.Since(shown) < r.patience {
			return
		}
		if !streaming {
			r.log("pgmill console: change under way", sofar, nil)
			r.w.Header().Set("Content-Type", "text/html; charset=utf-8")
			r.w.Header().Set("X-Accel-Buffering", "no") // Or nginx would hold the progress back.
			r.Heading, streaming = "Working…", true
			r.stream("progress-start", nil)
		}
		r.stream("progress-step", c.outcome(sofar))
		shown = time.Now()
	})
	if errors.Is(err, errGrown) {
		r.status = http.StatusConflict
		return r.read((*request).confirm)
	}
	r.log("pgmill console: change", result, err)
	switch {
	case streaming && err != nil:
		r.stream("progress-end", trouble{Text: explain(err), Partial: c.outcome(result)})
	case streaming:
		r.stream("progress-end", trouble{Partial: c.outcome(result)})
	case err != nil && result.Changed > 0:
		return partial{err, c.outcome(result)}
	case err != nil:
		return err
	default:
		r.leaveNotice(c.outcome(result), 60)
		redirect(r.w, r.Back())
	}
	return nil
}

// stream sends a part of the page at once. If the browser has gone, the request's
// context says so.
func (r *request) stream(part string, page any) {
	r.Page = page
	_ = templates.ExecuteTemplate(r.w, part, r)
	_ = http.NewResponseController(r.w).Flush()
}

// who names the user in records.
func (r *request) who() string { return cmp.Or(r.User.Name, "unnamed console user") }

func (r *request) log(message string, result admin.Result, err error) {
	level, target := slog.LevelInfo, set(maps.Clone(r.query), "do", "", "back", "", "confirmed", "")
	attrs := []any{
		"user", r.who(), "from", r.http.RemoteAddr, "action", r.Param("do"), "target", target.Encode(),
		"changed", result.Changed, "skipped", result.Skipped,
	}
	if err != nil {
		level, attrs = slog.LevelError, append(attrs, "error", explain(err))
	}
	r.config.Logger.Log(r.http.Context(), level, message, attrs...)
}
