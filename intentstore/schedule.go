package intentstore

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/wire"
)

// occurrenceHeader carries the time that an occurrence stands for. Handlers do not see it.
const occurrenceHeader = "intentOccurrence"

// Schedule is a command that recurs.
type Schedule struct {
	// Name identifies it among all runners of the schema.
	Name string
	// Spec is a cron expression such as "0 3 * * *", with an optional field of
	// seconds in front, a word such as "@daily", or an interval such as "@every 90s".
	Spec string
	// Zone names the time zone of Spec, which may also start with "CRON_TZ=name".
	// The default is UTC.
	Zone string
	// Topic and Message are the command. Each occurrence has an id of its own.
	Topic   string
	Message *message.Message
}

// Validate reports what is wrong with a schedule, without a database.
func (s Schedule) Validate() error {
	_, err := s.calendar()
	return err
}

func (s Schedule) calendar() (calendar, error) {
	c, err := parseCalendar(s.Spec, s.Zone)
	err = errors.Join(err, checkName("Topic", s.Topic), checkName("Name", s.Name))
	if err == nil && len(s.Name) > maxNameBytes/2 {
		err = failure.Config("Name", "it may have at most %d bytes", maxNameBytes/2)
	}
	if s.Message == nil {
		err = errors.Join(err, failure.Config("Message", "it is nil"))
	}
	if err != nil {
		return c, fmt.Errorf("schedule %.64q: %w", s.Name, err)
	}
	return c, nil
}

// Occurrence returns the time that the command being handled stands for, in UTC,
// if a schedule made it.
func Occurrence(ctx context.Context) (at time.Time, scheduled bool) {
	if run := intents.From(ctx); run != nil {
		at = run.Occurrence
	}
	return at, !at.IsZero()
}

// A declaration is a schedule as this runner has it.
type declaration struct {
	name, spec string
	calendar
	command Command
	// version differs between runners that disagree about the schedule.
	version string
}

// Schedule has the runner dispatch a command at each of a schedule's times, until
// it closes. Every replica makes the same call, and each occurrence runs once.
//
// A new schedule starts with its next occurrence. One that is due while the last
// is still open waits for it, and of several missed ones only the latest runs.
// The newest declaration of a name wins, and a schedule that no running replica
// declares does nothing.
func (r *Runner) Schedule(s Schedule) error {
	c, err := s.calendar()
	if err != nil {
		return err
	}
	command, err := r.command(s.Topic, newMessage(context.Background(), "-", slices.Clone(s.Message.Payload), s.Message.Metadata))
	if err == nil && command.due != nil {
		err = failure.Config("Message", "it has a delay, but its times come from the schedule")
	}
	if err != nil {
		return fmt.Errorf("schedule %.64q: %w", s.Name, err)
	}
	// The metadata is left out, since a marshaler writes a new id and time into it.
	version := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %s", s.Spec, c.zone, s.Topic, command.Payload))
	return r.scheduler.declare(&declaration{name: s.Name, spec: s.Spec, calendar: c, command: command, version: fmt.Sprintf("%x", version[:12])})
}

// occurrence returns the command that stands for a time.
func (d *declaration) occurrence(at time.Time) Command {
	c, text := d.command, at.UTC().Format(time.RFC3339Nano)
	c.ID = d.name + "@" + text
	c.Metadata = newMessage(context.Background(), "", nil, c.Metadata).Metadata
	c.Metadata[occurrenceHeader] = text
	for header, value := range map[string]string{wire.MessageID: c.ID, wire.OccurredAt: at.UTC().Format(wire.TimeLayout)} {
		if c.Metadata[header] != "" {
			c.Metadata[header] = value
		}
	}
	// This keeps an occurrence that an operator has returned from running beside a later one.
	if c.AggregateID == "" {
		c.AggregateID = "schedule:" + d.name
	}
	return c
}
