# Every service reads this file, and then the PGMILL_* variables.
transport: pgmq-queue

consumer:
  concurrency: 32
  retryDelay: 200ms

# The leases are far below their defaults, so that a killed service's work is
# taken up again while you watch.
forwarder:
  lease: 2s
  retryDelay: 200ms
intents:
  grace: 2s
  retryDelay: 200ms
  maxAttempts: 10
sql:
  lease: 2s
pgmq:
  subscriber:
    lease: 2s
  publisher:
    # On pgmq-queue every service gets every event, and skips those it has no handler for.
    queues: [storefront, fulfilment, payments]
