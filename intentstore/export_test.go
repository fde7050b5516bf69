package intentstore

import "context"

// ReleaseTimers makes intents of the timers that are due, as a serving runner does.
func (s *Store) ReleaseTimers(ctx context.Context) (bool, error) { return s.releaseTimers(ctx) }
