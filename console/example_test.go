package console_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/console"
	"github.com/pgmill/pgmill/internal/testenv"
)

func Example() {
	ctx, mux := context.Background(), http.NewServeMux()
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	defer pool.Close()

	a, err := admin.New(ctx, pool, admin.Config{})
	check(err)
	ui, err := console.New(a, console.Config{
		Title: "Production",
		Authorize: func(r *http.Request) console.User {
			name, role := signedIn(r) // Your own login.
			access := map[string]console.Access{"support": console.Read, "on-call": console.Write}
			return console.User{Name: name, Access: access[role]}
		},
	})
	check(err)
	mux.Handle("/ops/pgmill/", ui)

	response := httptest.NewRecorder()
	mux.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/ops/pgmill/", nil))
	fmt.Println(response.Code, response.Body)
	// Output: 403 You have no access to this console.
}

// signedIn stands for an application's sessions. It knows nobody.
func signedIn(*http.Request) (name, role string) { return "", "" }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
