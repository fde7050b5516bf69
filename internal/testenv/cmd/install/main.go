// Command install gets the servers and the browser that the tests need, if they are missing.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/pgmill/pgmill/internal/testenv"
)

func main() {
	if err := testenv.Install(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
