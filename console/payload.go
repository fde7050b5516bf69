package console

import (
	"encoding/hex"
	"encoding/json"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/pgmill/pgmill/internal/display"
)

const (
	// A page shows so many bytes of text, or of anything else.
	shownText, shownBinary = 32 << 10, 2 << 10
	// deepestIndent keeps JSON that is nested thousands deep from growing a thousandfold.
	deepestIndent = 16
)

// payload is a message's body, ready to show.
type payload struct {
	Kind   string
	Size   int64
	Tokens []token
	// Cut says that there is more than the tokens.
	Cut bool
}

type token struct{ Class, Text string }

func newPayload(body []byte) *payload {
	shown := min(len(body), shownText)
	p := &payload{Size: int64(len(body)), Cut: len(body) > shown}
	switch {
	case json.Valid(body):
		p.Kind, p.Tokens = "JSON", layOut(string(body[:shown]))
	case utf8.Valid(body):
		p.Kind, p.Tokens = "Text", []token{{Text: block(string(body[:shown]))}}
	default:
		shown = min(len(body), shownBinary)
		p.Kind, p.Tokens, p.Cut = "Binary", []token{{Text: hex.Dump(body[:shown])}}, len(body) > shown
	}
	return p
}

// jsonToken matches a string, which may have lost its end, an empty pair of
// brackets, a mark, or a literal.
var jsonToken = regexp.MustCompile(`"(?:[^"\\]|\\.)*"?|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:"]+`)

// layOut indents the start of a JSON text. It decodes nothing, so numbers keep
// every digit, and keys their order and their repeats.
func layOut(source string) (tokens []token) {
	depth := 0
	newline := func(deeper int) string {
		depth += deeper
		return "\n" + strings.Repeat("  ", min(depth, deepestIndent))
	}
	for _, found := range jsonToken.FindAllString(source, -1) {
		t := token{Text: found}
		switch {
		case found == "{" || found == "[":
			t.Text += newline(1)
		case found == "}" || found == "]":
			t.Text = newline(-1) + found
		case found == ",":
			t.Text += newline(0)
		case found == ":":
			t.Text, tokens[len(tokens)-1].Class = ": ", "name"
		case found[0] == '{' || found[0] == '[':
			t.Text = found[:1] + found[len(found)-1:]
		case found[0] == '"':
			t = token{"string", display.Escape(found)}
		default:
			t.Class = "literal"
		}
		tokens = append(tokens, t)
	}
	return tokens
}
