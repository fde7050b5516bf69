package testenv

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
)

// keptLines is how much of the end of its log a failed test prints.
const keptLines = 300

// Recorder is a [watermill.LoggerAdapter] that keeps what it is told.
type Recorder struct {
	fields watermill.LogFields
	record *record // shared with the loggers that With derives
}

type record struct {
	mu     sync.Mutex
	lines  []string
	errors []string
}

// Logger returns a logger that prints only if the test fails.
func Logger(t testing.TB) *Recorder {
	r := &record{}
	t.Cleanup(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if t.Failed() && len(r.lines) > 0 {
			t.Logf("end of the log:\n%s", strings.Join(r.lines, "\n"))
		}
	})
	return &Recorder{record: r}
}

// Errors returns everything logged as an error so far, each as "message: error fields".
func (r *Recorder) Errors() []string {
	r.record.mu.Lock()
	defer r.record.mu.Unlock()
	return slices.Clone(r.record.errors)
}

// Has reports whether a recent line of any level contains text.
func (r *Recorder) Has(text string) bool {
	r.record.mu.Lock()
	defer r.record.mu.Unlock()
	return slices.ContainsFunc(r.record.lines, func(line string) bool { return strings.Contains(line, text) })
}

// Error implements [watermill.LoggerAdapter].
func (r *Recorder) Error(msg string, err error, fields watermill.LogFields) {
	r.log("ERROR", fmt.Sprintf("%s: %v", msg, err), fields)
}

// Info implements [watermill.LoggerAdapter].
func (r *Recorder) Info(msg string, fields watermill.LogFields) { r.log("INFO", msg, fields) }

// Debug implements [watermill.LoggerAdapter].
func (r *Recorder) Debug(msg string, fields watermill.LogFields) { r.log("DEBUG", msg, fields) }

// Trace implements [watermill.LoggerAdapter]. Traces are dropped: they would crowd out the rest.
func (r *Recorder) Trace(string, watermill.LogFields) {}

// With implements [watermill.LoggerAdapter].
func (r *Recorder) With(fields watermill.LogFields) watermill.LoggerAdapter {
	return &Recorder{fields: r.fields.Add(fields), record: r.record}
}

func (r *Recorder) log(level, text string, fields watermill.LogFields) {
	if all := r.fields.Add(fields); len(all) > 0 {
		text += " " + strings.TrimPrefix(fmt.Sprint(all), "map")
	}
	r.record.mu.Lock()
	defer r.record.mu.Unlock()
	if level == "ERROR" {
		r.record.errors = append(r.record.errors, text)
	}
	lines := append(r.record.lines, time.Now().Format("15:04:05.000 ")+level+" "+text)
	r.record.lines = lines[max(0, len(lines)-keptLines):]
}
