// Package testenv runs the real servers that pgmill's tests, demo, benchmarks and fault run
// work against: Postgres with pgmq, RabbitMQ, PgBouncer and a proxy that injects faults.
//
// A program starts what it needs with [StartPostgres] and its siblings and closes it again.
// A test package calls [Main] from TestMain, and each test asks for a database of its own
// with [Pool] or [URL]. Missing programs are installed on first use. A server that cannot be
// had is an error, never a skipped test.
//
// # Lifetime
//
// Nothing here depends on deferred calls to clean up. Every process has a small shell beside
// it that reads from a pipe which only the owner can write to. However the owner ends, the
// kernel closes the pipe and the shell stops the process. A temporary folder is removed the
// same way, once its owner and every process that used it have gone.
//
// # Environment
//
//	DATABASE_URL  an existing Postgres server to create databases in
//	AMQP_URL      an existing broker for [AMQPURL]
//	PGMQ_SQL      the install script of another pgmq version
//	POSTGRES_BIN  the folder that holds initdb and postgres
//	PGMILL_CACHE  where downloads are kept, instead of .cache in the checkout
package testenv
