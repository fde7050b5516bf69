package retry

import (
	"errors"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
)

// maxExcusedWait bounds the wait after a failure that used no attempt, so that
// work resumes soon after an outage.
const maxExcusedWait = 5 * time.Second

// Policy says how often, and how far apart, a message is tried.
type Policy struct {
	// Attempts is the number of failures after which pgmill gives up.
	Attempts int
	// Delay is the wait after the first failure. It doubles each time up to MaxDelay.
	Delay, MaxDelay time.Duration
}

// Fill gives the zero fields their defaults and refuses negative ones. The
// arguments are what the user's config calls the three fields.
func (p *Policy) Fill(attempts, delay, maxDelay string) error {
	return errors.Join(
		failure.Default(attempts, &p.Attempts, DefaultAttempts),
		failure.Default(delay, &p.Delay, DefaultInitial),
		failure.Default(maxDelay, &p.MaxDelay, max(DefaultMax, p.Delay)),
	)
}

// Verdict is what follows a failure.
type Verdict struct {
	// Attempts is how many are used up, this failure included if it counts.
	Attempts int
	// Wait is the time until the next try.
	Wait time.Duration
	// GiveUp says that the failure is permanent or that no attempt is left.
	GiveUp bool
}

// Decide judges err, which has passed failure.Safe, for a message that had used
// some attempts before. outage says that pgmill's own database or transport did
// not answer. The type of err never says so.
func (p Policy) Decide(err error, used int, outage bool) Verdict {
	v, permanent := Verdict{Attempts: used}, failure.IsPermanent(err)
	if permanent || !outage && !failure.IsUnhandled(err) {
		v.Attempts++
		v.Wait, v.GiveUp = Delay(v.Attempts, p.Delay, p.MaxDelay), permanent || v.Attempts >= p.Attempts
	} else {
		v.Wait = Delay(max(used, 1), p.Delay, min(p.MaxDelay, maxExcusedWait))
	}
	if wait, set := failure.Wait(err); set {
		v.Wait = wait
	}
	return v
}
