package console

import (
	"fmt"
	"html/template"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/display"
)

// None of these returns a template.HTML or its like, so html/template escapes all of it.
var funcs = template.FuncMap{
	"text": text, "reason": reason, "firstLine": firstLine, "capital": capital,
	"number": number, "counted": counted, "span": span, "relative": relative, "stamp": stamp,
	"noun": admin.Noun, "where": where, "states": admin.States,
	"link": link, "list": listLink, "entryLink": entryLink,
	"asset": func(name string) string { return link(name, "v", assetVersions[name]) },
	"size":  func(n int) int64 { return int64(n) },
}

// text makes a name fit to show, with its invisible characters spelled out.
func text(s string) string { return display.Escape(display.Clip(s, 300)) }

// reason does so for an error, which may be a stack trace or quote a password.
func reason(s string) string { return block(display.Clip(display.Redact(s), 20_000)) }

func block(s string) string {
	return display.Escape(strings.NewReplacer("\t", "    ", "\r\n", "\n").Replace(s))
}

func firstLine(s string) string {
	line, _, _ := strings.Cut(s, "\n")
	return text(display.Redact(line))
}

func capital(value any) string {
	s := fmt.Sprint(value)
	first, size := utf8.DecodeRuneInString(s)
	if size == 0 {
		return ""
	}
	return string(unicode.ToUpper(first)) + s[size:]
}

// number writes a count with its thousands apart.
func number(n int64) string {
	digits := []byte(strconv.FormatInt(n, 10))
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = slices.Insert(digits, i, ',')
	}
	return string(digits)
}

func counted(n int64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return number(n) + " " + noun + "s"
}

// span writes a duration in the one unit that suits it.
func span(d time.Duration) string {
	const day = 24 * time.Hour
	in := func(unit time.Duration) int64 { return int64(d.Round(unit) / unit) }
	switch {
	case d < 100*time.Second:
		return number(in(time.Second)) + " s"
	case d < 100*time.Minute:
		return number(in(time.Minute)) + " min"
	case d < 2*day:
		return number(in(time.Hour)) + " h"
	}
	return counted(in(day), "day")
}

func relative(t time.Time) string {
	switch d := time.Until(t); {
	case d.Abs() > 365*24*time.Hour:
		return t.UTC().Format("2 Jan 2006")
	case d.Abs() < time.Second:
		return "now"
	case d > 0:
		return "in " + span(d)
	default:
		return span(-d) + " ago"
	}
}

func stamp(t time.Time) string { return t.UTC().Format(time.DateTime) + " UTC" }

// where names a kind of place.
func where(store admin.Store) string {
	return map[admin.Store]string{admin.Outbox: "outbox", admin.Log: "log", admin.Queue: "queue", admin.Intents: "command"}[store]
}
