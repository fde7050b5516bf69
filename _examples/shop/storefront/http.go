package storefront

import (
	"embed"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"

	"github.com/jackc/pgx/v5"
)

//go:embed page
var page embed.FS

const maxBasketBytes = 16 << 10

func (s storefront) route(mux *http.ServeMux) {
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", "default-src 'self'; img-src data:")
		http.ServeFileFS(w, r, page, "page/index.html")
	})
	mux.Handle("GET /page/", http.FileServerFS(page))
	mux.Handle("GET /events", liveFeed(s.svc))
	mux.HandleFunc("GET /products", func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, Catalogue) })
	mux.HandleFunc("PUT /orders/{id}", s.putOrder)
	mux.HandleFunc("GET /orders/{id}", s.getOrder)
}

func (s storefront) putOrder(w http.ResponseWriter, r *http.Request) {
	var basket Basket
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBasketBytes)).Decode(&basket); err != nil {
		http.Error(w, "unreadable order: "+err.Error(), http.StatusBadRequest)
		return
	}
	if err := s.place(r.Context(), r.PathValue("id"), basket); err != nil {
		writeError(w, err)
		return
	}
	w.WriteHeader(http.StatusAccepted)
}

func (s storefront) getOrder(w http.ResponseWriter, r *http.Request) {
	order, err := s.find(r.Context(), r.PathValue("id"))
	if err != nil {
		writeError(w, err)
		return
	}
	writeJSON(w, order)
}

func writeError(w http.ResponseWriter, err error) {
	switch {
	case errors.Is(err, errInvalid):
		http.Error(w, err.Error(), http.StatusBadRequest)
	case errors.Is(err, errTaken):
		http.Error(w, err.Error(), http.StatusConflict)
	case errors.Is(err, pgx.ErrNoRows):
		http.Error(w, "no such order", http.StatusNotFound)
	default:
		slog.Error("A request failed", "error", err)
		http.Error(w, "something went wrong; please try again", http.StatusInternalServerError)
	}
}

func writeJSON(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // It fails only if the client has gone.
}
