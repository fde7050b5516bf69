package main

import (
	"context"
	"encoding/json"
	"net/http"
	"time"

	gqlgen "github.com/99designs/gqlgen/graphql"
	"github.com/99designs/gqlgen/graphql/handler"
	"github.com/99designs/gqlgen/graphql/handler/transport"
	"github.com/graph-gophers/graphql-go"
	"github.com/vektah/gqlparser/v2"
	"github.com/vektah/gqlparser/v2/ast"
	"github.com/vektah/gqlparser/v2/gqlerror"
)

// newHandler serves a schema over POST and WebSocket. graphql-go runs resolvers
// without generated code but has no WebSocket server, so gqlgen's carries it.
func newHandler(schema string, resolver any) http.Handler {
	server := handler.New(executor{
		parsed: gqlparser.MustLoadSchema(&ast.Source{Input: schema}),
		// By default graphql-go drops an update that a client has not taken within a second.
		resolvers: graphql.MustParseSchema(schema, resolver, graphql.SubscribeResolverTimeout(time.Hour)),
	})
	server.AddTransport(transport.Websocket{})
	server.AddTransport(transport.POST{})
	return server
}

type executor struct {
	parsed    *ast.Schema
	resolvers *graphql.Schema
}

func (e executor) Schema() *ast.Schema { return e.parsed }

func (executor) Complexity(context.Context, string, string, int, map[string]any) (int, bool) {
	return 0, false
}

func (e executor) Exec(ctx context.Context) gqlgen.ResponseHandler {
	request := gqlgen.GetOperationContext(ctx)
	// gqlgen keeps numbers as json.Number, which graphql-go does not read.
	var variables map[string]any
	encoded, err := json.Marshal(request.Variables)
	if err == nil {
		err = json.Unmarshal(encoded, &variables)
	}
	var responses <-chan any
	if err == nil {
		responses, err = e.resolvers.Subscribe(ctx, request.RawQuery, request.OperationName, variables)
	}
	if err != nil {
		return gqlgen.OneShot(gqlgen.ErrorResponse(ctx, "%v", err))
	}
	return func(context.Context) *gqlgen.Response {
		next, open := (<-responses).(*graphql.Response)
		if !open {
			return nil
		}
		response := &gqlgen.Response{Data: next.Data}
		for _, err := range next.Errors {
			response.Errors = append(response.Errors, gqlerror.Errorf("%s", err.Message))
		}
		return response
	}
}
