// Package faults runs pgmill in real processes, breaks things around them on a
// seeded schedule, and checks its promises against what the database then holds.
// docs/faults.md describes the method.
//
// [Run] is the supervisor. It starts private servers, and starts its own program
// again for every node: a producer, a forwarder, a consumer or an intent runner.
// So a program that calls Run must first call [ServeIfNode].
//
// Each node reaches the servers through proxies of its own. It takes one-word
// orders on standard input, reports on standard output, logs on standard error,
// and shuts down when its input ends.
//
// Faults run side by side, but each holds the lock of its victim.
package faults
