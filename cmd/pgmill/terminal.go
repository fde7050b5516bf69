package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/pgmill/pgmill/internal/display"
)

// terminal is the command's only way to the operator. Results go to out, and
// all else to log.
type terminal struct {
	keyboard io.Reader // Nil unless standard input is a terminal.
	out, log *screen
	json     bool
}

func newTerminal(keyboard io.Reader, stdout, stderr io.Writer) *terminal {
	return &terminal{
		keyboard: keyboard,
		out:      &screen{to: stdout, clean: display.Escape},
		log:      &screen{to: stderr, clean: func(text string) string { return display.Escape(display.Redact(text)) }},
	}
}

// screen cleans all that is written to it. Each write must be whole characters.
type screen struct {
	to    io.Writer
	clean func(string) string

	mu  sync.Mutex // Guards to and err.
	err error      // The first failed write.
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		_, s.err = io.WriteString(s.to, s.clean(string(p)))
	}
	return len(p), nil
}

func (s *screen) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (c *terminal) say(format string, args ...any)  { _, _ = fmt.Fprintf(c.out, format+"\n", args...) }
func (c *terminal) note(format string, args ...any) { _, _ = fmt.Fprintf(c.log, format+"\n", args...) }

// warn tells of errors that the command goes on after.
func (c *terminal) warn(errs ...error) {
	for _, err := range errs {
		if err != nil {
			c.note("warning: %s", oneLine(err.Error()))
		}
	}
}

// result prints value under --json, and otherwise calls text.
func (c *terminal) result(value any, text func()) error {
	if c.json {
		c.say("%s", indented(value, ""))
	} else {
		text()
	}
	return c.out.failure()
}

// indented returns a value as JSON whose later lines start with prefix.
func indented(value any, prefix string) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetIndent(prefix, "  ")
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // Results hold only plain values, and times that admin has bounded.
	return strings.TrimSpace(text.String())
}

// table is rows of cells, the headings first.
type table [][]any

func (t *table) add(cells ...any) { *t = append(*t, cells) }

func (c *terminal) table(rows table) {
	var aligned bytes.Buffer
	w := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = cmp.Or(oneLine(fmt.Sprint(cell)), "-")
		}
		_, _ = io.WriteString(w, strings.Join(cells, "\t")+"\n")
	}
	_ = w.Flush() // A buffer takes every write.
	_, _ = aligned.WriteTo(c.out)
}

// tableOr prints a table that has more than its headings, and otherwise a sentence.
func (c *terminal) tableOr(rows table, none string) {
	if len(rows) > 1 {
		c.table(rows)
	} else {
		c.say("%s", none)
	}
}

// consent is the flag of every command that destroys something.
type consent struct {
	Yes bool `short:"y" help:"Do not ask. It is required when there is no terminal."`
}

// confirm returns nil if the operator agrees to an action such as "delete 3 rows".
func (y consent) confirm(ctx context.Context, c *terminal, action string) error {
	if y.Yes {
		return nil
	}
	if c.keyboard == nil {
		return usage("this would %s; add --yes to go ahead", action)
	}
	_, _ = fmt.Fprintf(c.log, "This will %s. Go ahead? [y/N] ", action)
	// Nothing can end a read from a terminal. If it is left behind, the process exits.
	typed := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(c.keyboard).ReadString('\n')
		typed <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-typed:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-ctx.Done():
		c.note("")
	}
	return errors.New("nothing was changed")
}

const progressEvery = 2 * time.Second

// progress reports on work that takes a while, until stop is called.
func (c *terminal) progress(state func() string) (stop func()) {
	began, done := time.Now(), make(chan struct{})
	var reporter sync.WaitGroup
	reporter.Go(func() {
		for ticks := time.Tick(progressEvery); ; {
			select {
			case <-ticks:
				c.note("%s (%v)", state(), secondsOf(time.Since(began)))
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		reporter.Wait()
	}
}
