package intents

import "github.com/pgmill/pgmill/internal/schema"

// Alive is for how long a runner's record of its topics and schedules counts.
const Alive = `interval '10 seconds'`

// Handled returns the condition that a live runner handles a topic.
func Handled(topic string) string {
	return `exists (select from {{schema}}.intent_handlers h
		where h.topic = ` + topic + ` and h.handles and h.seen_at > now() - ` + Alive + `)`
}

// TurnOf returns the id of the command whose turn it is in an aggregate, as the
// commands that are reserved for a service, or else for none, see it. Those of
// different services do not wait for each other.
func TurnOf(aggregate, service string) string {
	return `(select turn.id from {{schema}}.intents turn
		where turn.aggregate_id = ` + aggregate + ` and not turn.heavy and turn.kept_at is null
			and (turn.service in (` + service + `, '') or ` + service + ` = '')
		order by turn.has_turn desc, turn.seq limit 1)`
}

// Policies returns the rows of intent_handlers, called h, that count for a topic:
// those of all live runners. While none lives those of the last do, for a runner
// that only hands commands to a transport.
func Policies(topic string) string {
	return `{{schema}}.intent_handlers h where h.topic = ` + topic + `
		and h.seen_at > (select max(seen_at) from {{schema}}.intent_handlers where topic = h.topic) - ` + Alive
}

// Allowance returns how many more commands of a topic may be claimed now under
// all of its [Policies], or null if it has no limit.
func Allowance(topic string) string {
	return `(
		select min(least(
			l.max_running - (select count(*) from {{schema}}.intent_slots s where s.topic = ` + topic + ` and not s.ended),
			l.rate - (select count(*) from {{schema}}.intent_slots s where s.topic = ` + topic + ` and s.started_at > now() - l.per)))
		from (select distinct h.max_running, h.rate, h.per from ` + Policies(topic) + ` and (h.max_running > 0 or h.rate > 0)) l)`
}

// ScheduleHeld returns the condition that the row of intent_schedules called s
// may not start an occurrence: it is paused, or its last one is still open.
func ScheduleHeld(in schema.Schema) string {
	return `(` + in.Paused("schedule", "s.name") + `
		or exists (select from {{schema}}.intents i where i.id = s.last_id and i.kept_at is null))`
}
