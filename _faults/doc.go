// Package faults runs pgmill in real processes, breaks things around them on a
// seeded schedule, and checks its promises against what the database then holds.
// docs/faults.md describes the method.
//
// [Run] is the supervisor. It starts private servers, and starts its own program
// again for every replica. So a program that calls Run must first call [ServeIfReplica].
//
// A replica runs one service for each transport, and reaches the servers through
// proxies of its own. It takes orders on standard input, reports on standard
// output, logs on standard error, and shuts down when its input ends.
//
// Faults run side by side, but each holds the locks that its kind names.
package faults
