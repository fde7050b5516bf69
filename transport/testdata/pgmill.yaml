service: fulfilment
transport: pgmq-queue      # local | pgmq-queue | pgmq-topics | amqp | sql
consumer: {maxDeliveries: 5, retryDelay: "00:00:10"}
amqp:
  url: amqp://guest:guest@127.0.0.1:5672/
