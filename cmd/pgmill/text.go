package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// escape spells out all that a terminal would obey or hide, apart from line
// feeds. Characters take JSON's form, so escaped JSON keeps its value.
func escape(text string) string {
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

// oneLine escapes line feeds too.
func oneLine(text string) string { return strings.ReplaceAll(escape(text), "\n", `\n`) }

// cellWidth is the most characters of a message's own text in a table's cell.
const cellWidth = 80

// clip shortens text for a cell, and marks that it did.
func clip(text string) string {
	n := cellWidth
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

// redact hides the passwords of connection strings, which errors tend to quote.
func redact(text string) string {
	return keywordPassword.ReplaceAllString(urlPassword.ReplaceAllString(text, "${1}xxxxx@"), "${1}xxxxx")
}

// stamp writes a time for a table. The zero time is nothing.
func stamp(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339)
}

// when returns text if the condition holds.
func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

// orEmpty keeps a list from being null in JSON.
func orEmpty[T any](list []T) []T { return append([]T{}, list...) }

// seconds is a duration that is a number in JSON, and reads well in a table.
type seconds float64

func secondsOf(d time.Duration) seconds { return seconds(d.Round(time.Millisecond).Seconds()) }

func (s seconds) String() string {
	if s <= 0 {
		return "-"
	}
	return time.Duration(float64(s) * float64(time.Second)).Round(time.Second).String()
}

// counted writes a number with a noun whose plural ends in s.
func counted[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.FormatInt(int64(n), 10) + " " + noun
}
