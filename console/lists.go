package console

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/pgmill/pgmill/admin"
)

// shownGroups bounds the page of failures, which has the largest groups first.
const shownGroups = 100

func (r *request) failures(ctx context.Context) (err error) {
	var page struct {
		admin.Failures
		// More counts the groups that are left out.
		Total, More int64
	}
	if page.Failures, err = r.admin.Failures(ctx, admin.Filter{}); err != nil {
		return err
	}
	r.warn(page.Errors...)
	for _, g := range page.Groups {
		page.Total += g.Count
	}
	shown := min(len(page.Groups), shownGroups)
	page.Groups, page.More = page.Groups[:shown], int64(len(page.Groups)-shown)
	r.Live = true
	return r.show("failures", "Failures", page)
}

func (r *request) timers(ctx context.Context) (err error) {
	var page struct {
		Schedules []admin.Schedule
		Timers    admin.Page
	}
	if page.Schedules, err = r.admin.Schedules(ctx); r.partly(err) != nil {
		return err
	}
	if page.Timers, err = r.admin.List(ctx, admin.Filter{States: []admin.State{admin.Scheduled}, Limit: pageSize}); err != nil {
		return err
	}
	r.warn(page.Timers.Errors...)
	slices.SortStableFunc(page.Timers.Entries, func(a, b admin.Entry) int { return a.Due.Compare(b.Due) })
	r.Live = true
	return r.show("timers", "Timers", page)
}

func (r *request) services(ctx context.Context) error {
	var page struct {
		Services     []admin.Service
		Destinations []admin.Destination
		Commands     []admin.Command
	}
	var errs [3]error
	page.Services, errs[0] = r.admin.Services(ctx)
	page.Destinations, errs[1] = r.admin.Destinations(ctx)
	page.Commands, errs[2] = r.admin.Commands(ctx)
	if err := errors.Join(r.partly(errs[0]), r.partly(errs[1]), r.partly(errs[2])); err != nil {
		return err
	}
	r.Live = true
	return r.show("services", "Services", page)
}

func (r *request) replayForm(ctx context.Context) error {
	services, err := r.admin.Services(ctx)
	if r.partly(err) != nil {
		return err
	}
	i := slices.IndexFunc(services, func(s admin.Service) bool { return s.Name == r.Param("service") && s.Schema == r.Param("schema") })
	if i < 0 {
		return refuse(http.StatusNotFound, "There is no service %.100q.", r.Param("service"))
	}
	page := struct {
		admin.Service
		Topics, Names []string
	}{Service: services[i]}
	for _, h := range page.Handlers {
		if !h.Gone {
			page.Topics, page.Names = append(page.Topics, h.Topic), append(page.Names, h.Name)
		}
	}
	slices.Sort(page.Names)
	page.Topics, page.Names = slices.Compact(page.Topics), slices.Compact(page.Names)
	return r.show("replay", "Replay events", page)
}
