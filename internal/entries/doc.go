// Package entries lists, counts and changes the messages that pgmill has stored,
// whichever table they are in. Package admin is its public face, and the plugins'
// Admin types are views of it.
//
// A table describes one kind of rows in SQL, under the same column names as all
// others. So filtering, paging, counting and locking are written once.
//
// # Bounds
//
// Tables are read in windows of a few thousand rows along an index, each in a
// short transaction of its own. So no statement's cost depends on the size of a
// table, no snapshot holds back vacuum, and a call can stop when its time is up
// and say how far it got. An error in one table is reported beside the results
// of the others.
//
// # Changes
//
// A verb locks a batch of rows and looks at them again before it acts, so it
// never touches one that was claimed meanwhile. Batches go in the table's order,
// and a batch that fails ends the work on its table. That keeps each key's order.
package entries
