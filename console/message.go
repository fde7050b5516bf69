package console

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/pgmill/pgmill/admin"
)

type messagePage struct {
	// Entry is zero if all that is left of the message is its story.
	admin.Entry
	// Moved says that the entry which was asked for has gone.
	Moved   bool
	Blocker *admin.Entry
	// Group lists the entries that failed in the same way.
	Group   string
	Buttons []*button
	// Payload is nil if it is hidden.
	Payload *payload
	Story   admin.Story
	Steps   []step
}

// step is a moment of a story: a place where the message is or was, or a consumer that applied it.
type step struct {
	At    time.Time
	Entry *admin.Entry
	Mark  *admin.Mark
}

func (r *request) message(ctx context.Context) error {
	var page messagePage
	ref, id := r.Param("ref"), r.Param("id")
	if ref == "" && id == "" {
		return refuse(http.StatusBadRequest, "The address names no message.")
	}
	var err error
	if page.Entry, err = r.entry(ctx, ref); err != nil {
		return err
	}
	page.Moved = ref != "" && page.Ref == ""
	if id = cmp.Or(page.MessageID, id); id != "" {
		if page.Story, err = r.admin.Story(ctx, id); err != nil {
			return err
		}
	}
	r.warn(page.Story.Errors...)
	page.Steps = steps(page.Story)
	if page.Ref == "" {
		if page.Entry, err = r.entry(ctx, latest(page.Story)); err != nil {
			return err
		}
	}
	if page.Ref != "" {
		if err := r.describe(ctx, &page); err != nil {
			return err
		}
	} else if len(page.Steps)+len(page.Story.Caused) == 0 {
		r.status = http.StatusNotFound
	}
	r.Live = true
	return r.show("message", cmp.Or(text(page.Topic), "Message"), page)
}

// entry returns the zero Entry if there is none with the ref.
func (r *request) entry(ctx context.Context, ref string) (admin.Entry, error) {
	if ref == "" {
		return admin.Entry{}, nil
	}
	e, err := r.admin.Get(ctx, ref)
	if errors.Is(err, admin.ErrNotFound) {
		err = nil
	}
	return e, err
}

// latest returns the ref of the entry that says most about where a message stands.
func latest(story admin.Story) (ref string) {
	for _, e := range slices.Backward(story.Entries) {
		if e.State != admin.Done {
			return e.Ref
		}
		ref = cmp.Or(ref, e.Ref)
	}
	return ref
}

func steps(story admin.Story) (all []step) {
	for _, e := range story.Entries {
		all = append(all, step{At: e.At, Entry: &e})
	}
	for _, m := range story.Marks {
		all = append(all, step{At: m.At, Mark: &m})
	}
	slices.SortStableFunc(all, func(a, b step) int { return a.At.Compare(b.At) })
	return all
}

// describe adds what concerns the page's entry.
func (r *request) describe(ctx context.Context, page *messagePage) error {
	if !r.hides(page.Entry) {
		page.Payload = newPayload(page.Message.Payload)
	}
	for _, v := range verbs {
		// The two do the same to an entry that is retrying.
		if slices.Contains(v.States(), page.State) && (v.Verb != admin.RunNow || page.State != admin.Retrying) {
			page.Buttons = append(page.Buttons, r.EntryButton(v.Verb, page.Entry))
		}
	}
	if page.BlockedBy != "" {
		found, err := r.admin.List(ctx, admin.Filter{Refs: []string{page.BlockedBy}})
		if err != nil {
			return err
		}
		if len(found.Entries) > 0 {
			page.Blocker = &found.Entries[0]
		}
	}
	if slices.Contains(failedStates, page.State) {
		failures, err := r.admin.Failures(ctx, admin.Filter{Refs: []string{page.Ref}})
		if err != nil {
			return err
		}
		if len(failures.Groups) > 0 {
			page.Group = listLink(failures.Groups[0].Filter())
		}
	}
	return nil
}

func (r *request) hides(e admin.Entry) bool {
	return r.config.HidePayload != nil && r.config.HidePayload(r.User, e)
}

// download sends a payload's exact bytes, as a file that a browser will not open.
func (r *request) download(ctx context.Context) error {
	e, err := r.admin.Get(ctx, r.Param("ref"))
	if err != nil {
		return err
	}
	if r.hides(e) {
		return refuse(http.StatusForbidden, "This payload is hidden from you.")
	}
	r.w.Header().Set("Content-Type", "application/octet-stream")
	r.w.Header().Set("Content-Disposition", `attachment; filename="payload.bin"`)
	r.body = e.Message.Payload
	return nil
}
