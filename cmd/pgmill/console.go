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
)

// console is the command's only way to the operator. Results go to out, and
// all else to log.
type console struct {
	keyboard io.Reader // Nil unless standard input is a terminal.
	out, log *screen
	json     bool
}

func newConsole(keyboard io.Reader, stdout, stderr io.Writer) *console {
	return &console{
		keyboard: keyboard,
		out:      &screen{to: stdout, clean: escape},
		log:      &screen{to: stderr, clean: func(text string) string { return escape(redact(text)) }},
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

func (c *console) say(format string, args ...any)  { _, _ = fmt.Fprintf(c.out, format+"\n", args...) }
func (c *console) note(format string, args ...any) { _, _ = fmt.Fprintf(c.log, format+"\n", args...) }

// result prints value under --json, and otherwise calls text.
func (c *console) result(value any, text func()) error {
	if !c.json {
		text()
		return nil
	}
	encoder := json.NewEncoder(c.out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// table is rows of cells, the headings first.
type table [][]any

func (t *table) add(cells ...any) { *t = append(*t, cells) }

func (c *console) table(rows table) {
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

// consent is the flag of every command that destroys something.
type consent struct {
	Yes bool `short:"y" help:"Do not ask. It is required when there is no terminal."`
}

// confirm returns nil if the operator agrees to an action such as "delete 3 rows".
func (y consent) confirm(ctx context.Context, c *console, action string) error {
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
func (c *console) progress(state func() string) (stop func()) {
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
