package main

import (
	"context"
	"encoding/json"
	"net/http"
	"net/netip"
	"net/url"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/console"
)

// mountBackOffice adds the console, and a switch that gives it something to mend.
func mountBackOffice(ctx context.Context, mux *http.ServeMux, pool *pgxpool.Pool, cards *provider.Flaky) error {
	a, err := admin.New(ctx, pool, admin.Config{})
	if err != nil {
		return err
	}
	ui, err := console.New(a, console.Config{Title: "The Mill Shop", Authorize: func(r *http.Request) console.User {
		if !fromThisMachine(r) {
			return console.User{}
		}
		return console.User{Name: "shopkeeper", Access: console.Write}
	}})
	if err != nil {
		return err
	}
	mux.Handle("/console/", ui)

	suspension := func(w http.ResponseWriter, r *http.Request) {
		if !fromThisMachine(r) {
			http.Error(w, "only for a browser on the shop's own machine", http.StatusForbidden)
			return
		}
		var err error
		suspended := r.Method == http.MethodPut
		if suspended || r.Method == http.MethodDelete {
			err = cards.SetSuspended(r.Context(), suspended)
		} else {
			suspended, err = cards.Suspended(r.Context())
		}
		if err != nil {
			http.Error(w, "the provider does not answer", http.StatusBadGateway)
			return
		}
		_ = json.NewEncoder(w).Encode(suspended) // It fails only if the client has gone.
	}
	for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodDelete} {
		mux.HandleFunc(method+" /suspension", suspension)
	}
	return nil
}

// fromThisMachine stands in for a login. It checks the Host too, since another
// site can point its own name at 127.0.0.1.
func fromThisMachine(r *http.Request) bool {
	return isLoopback(r.RemoteAddr) && isLoopback(r.Host)
}

func isLoopback(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	address, _ := netip.ParseAddr(host) // What is no address is no loopback address.
	return host == "localhost" || address.IsLoopback()
}
