// Package display makes foreign text fit to show to an operator.
package display

import (
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Escape spells out all that a terminal or a page would obey or hide, apart from line
// feeds. Characters take JSON's form, so escaped JSON keeps its value.
func Escape(text string) string {
	var b strings.Builder
	b.Grow(len(text))
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&b, `\x%02x`, text[0])
		case r == '\n' || unicode.IsGraphic(r):
			b.WriteString(text[:size])
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				fmt.Fprintf(&b, `\u%04x`, unit)
			}
		}
		text = text[size:]
	}
	return b.String()
}

// Clip shortens text to n characters, and marks that it did.
func Clip(text string, n int) string {
	for i := range text {
		if n--; n < 0 {
			return text[:i] + "…"
		}
	}
	return text
}

var (
	urlPassword     = regexp.MustCompile(`(://[^\s:/]*:)\S*@`)
	keywordPassword = regexp.MustCompile(`(password\s*=\s*)(?:'(?:\\.|[^'])*'|[^\s"]+)`)
)

// Redact hides the passwords of connection strings, which errors tend to quote.
func Redact(text string) string {
	return keywordPassword.ReplaceAllString(urlPassword.ReplaceAllString(text, "${1}xxxxx@"), "${1}xxxxx")
}
