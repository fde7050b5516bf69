package main

import (
	"fmt"
	"syscall"
	"time"
)

// measureCosts starts to count, and returns the function that prints the result.
func (t *trial) measureCosts() (report func()) {
	const written = `select (pg_current_wal_insert_lsn() - '0/0')::bigint`
	wal, cpu := t.count(written), t.cpuTime()
	return func() {
		cpu = t.cpuTime() - cpu
		fmt.Printf("  %s rate=%.0f/s wal=%dB cpu=%v\n", t.side, t.result, (t.count(written)-wal)/t.n, cpu/time.Duration(t.n))
	}
}

func (t *trial) cpuTime() time.Duration {
	var usage syscall.Rusage
	t.check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
