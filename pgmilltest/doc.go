// Package pgmilltest tests the handlers of a service.
//
// A [Recorder] needs no database. Its service sends nothing, and keeps what was
// published, sent, scheduled and cancelled for the test to look at.
//
// A [Harness] runs a real service on the test's Postgres, in schemas of its own.
// It waits until the service is idle, and moves time forward.
package pgmilltest
