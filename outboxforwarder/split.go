package outboxforwarder

import (
	"cmp"
	"slices"
)

// byTopic splits jobs into calls of one topic each, to be made in turn. A job
// joins the first call of its topic that does not come before its key's last one.
func byTopic(jobs []*job) (calls [][]*job) {
	if len(jobs) == 0 {
		return nil
	}
	if !slices.ContainsFunc(jobs, func(j *job) bool { return j.Value.topic != jobs[0].Value.topic }) {
		return [][]*job{jobs}
	}
	callsOf, lastOfKey := map[string][]int{}, map[int64]int{}
	for _, j := range jobs {
		own := callsOf[j.Value.topic]
		i, _ := slices.BinarySearch(own, lastOfKey[j.Key()])
		if i == len(own) {
			own, calls = append(own, len(calls)), append(calls, nil)
			callsOf[j.Value.topic] = own
		}
		calls[own[i]], lastOfKey[j.Key()] = append(calls[own[i]], j), own[i]
	}
	return calls
}

func hasFailed(j *job) bool { return j.Value.Failures > 0 }

// byHistory separates the keys whose first job has failed before. Of those, the
// ones with the fewest attempts come first, so that each gets its turn.
func byHistory(jobs []*job) (fresh, retried []*job) {
	if !slices.ContainsFunc(jobs, hasFailed) {
		return jobs, nil
	}
	attempts := map[int64]int{}
	for _, j := range jobs {
		_, known := attempts[j.Key()]
		if !known && hasFailed(j) {
			attempts[j.Key()], known = j.Value.Attempts, true
		}
		if known {
			retried = append(retried, j)
		} else {
			fresh = append(fresh, j)
		}
	}
	slices.SortStableFunc(retried, func(a, b *job) int { return cmp.Compare(attempts[a.Key()], attempts[b.Key()]) })
	return fresh, retried
}
