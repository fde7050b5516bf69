package main

import (
	"strconv"
	"strings"
	"time"

	"github.com/pgmill/pgmill/internal/display"
)

// oneLine escapes line feeds too.
func oneLine(text string) string { return strings.ReplaceAll(display.Escape(text), "\n", `\n`) }

// cellWidth is the most characters of a message's own text in a table's cell.
const cellWidth = 80

// clip shortens text for a cell, and marks that it did.
func clip(text string) string { return display.Clip(text, cellWidth) }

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
