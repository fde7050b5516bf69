// Package queue is the place in Postgres where a service's messages wait: a pgmq
// queue, or the service's rows of the table in pgmill's schema. Both have the
// same columns and keep the same record in their headers, so they differ only in
// the SQL that a Queue holds.
package queue

import (
	"strings"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
)

// Queue describes a queue and its archive. Its fields other than Name are SQL.
type Queue struct {
	// Name is the pgmq queue's or the service's.
	Name string
	// Table and Archive are qualified and quoted.
	Table, Archive string
	// Mine is the condition for the rows of both tables that belong to this queue.
	Mine string

	// Topic is a row's topic, or empty text if only its headers can tell.
	Topic string
	// Body reads a row's payload, and BodySize estimates its bytes.
	Body, BodySize string
	// Unpack, if set, turns Body into the payload. own holds pgmill's headers.
	Unpack func(body []byte, own map[string]string) ([]byte, error)

	// OnClaim adds to the SET list of a claim, and Copied to the columns that go
	// into the archive. Each is empty or starts with a comma.
	OnClaim, Copied string
	// SharesIDs says that a row keeps its id in the archive.
	SharesIDs bool
}

const (
	plainTable   = `{{schema}}.queue`
	plainArchive = `{{schema}}.queue_archive`
)

// Plain returns a service's queue in pgmill's own table.
func Plain(s schema.Schema, service string) Queue {
	return Queue{
		Name: service, Table: s.SQL(plainTable), Archive: s.SQL(plainArchive), Mine: `service = ` + Literal(service),
		Topic: "topic", Body: "message", BodySize: "octet_length(message)", Copied: ", service, topic",
	}
}

// Braces are escaped so that nothing in a literal is taken for a {{placeholder}}.
var escapes = strings.NewReplacer(`\`, `\\`, `'`, `''`, `{{`, `{\x7b`)

// Literal quotes text for a statement that is built once and cannot take it as
// an argument.
func Literal(text string) string { return `E'` + escapes.Replace(failure.Storable(text)) + `'` }
