// Package admin shows and mends what pgmill has stored: the outbox, the queues of
// every transport, and intents. The pgmill command and the web console are thin
// layers over it.
//
// Every stored message is an [Entry] in some [State]. One [Filter] chooses entries,
// to list, count or group them, or to [Admin.Apply] a [Verb] to them:
//
//	a, err := admin.New(ctx, pool, admin.Config{})
//	page, err := a.List(ctx, admin.Filter{Key: "order-42"})
//	result, err := a.Apply(ctx, admin.Retry, admin.Filter{Service: "billing", Reason: "timeout"}, nil)
//
// # Large and troubled databases
//
// A page or a count stops reading after Config.Budget, and then says that it was
// cut short or is an estimate. A table that is locked, broken or hidden from the
// role is named in the result's Errors, and the others are still read. A call
// itself fails only for bad arguments, or if the database does not answer.
//
// Everything is read from Postgres, so no service needs to be running.
package admin
