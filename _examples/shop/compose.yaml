# UNTESTED: this file has never been run against a Docker engine. `make shop` is
# the tested way to start the shop.
#
#   docker compose up                                  on pgmq-queue
#   TRANSPORT=amqp docker compose --profile amqp up    on RabbitMQ
#
# The page is then at http://127.0.0.1:8080.
name: pgmill-shop

x-service: &service
  image: golang:1.26
  working_dir: /src/_examples
  volumes:
    - ../..:/src:ro
    - go-modules:/go/pkg/mod
    - go-builds:/root/.cache/go-build
  environment:
    DATABASE_URL: postgres://postgres:shop@postgres/postgres?sslmode=disable&pool_max_conns=12
    PGMILL_TRANSPORT: ${TRANSPORT:-pgmq-queue}
    PGMILL_AMQP_URL: amqp://shop:shop@rabbitmq/
  depends_on:
    postgres: {condition: service_healthy}
    rabbitmq: {condition: service_healthy, required: false}
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/readyz"]
    interval: 2s
    start_period: 10m # The first start compiles.

services:
  postgres:
    image: ghcr.io/pgmq/pg18-pgmq:v1.11.1
    environment: {POSTGRES_PASSWORD: shop}
    configs:
      - {source: pgmq, target: /docker-entrypoint-initdb.d/pgmq.sql}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      start_period: 1m

  rabbitmq:
    image: rabbitmq:4
    profiles: [amqp]
    environment: {RABBITMQ_DEFAULT_USER: shop, RABBITMQ_DEFAULT_PASS: shop}
    healthcheck:
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, --quiet, check_port_connectivity]
      interval: 5s
      start_period: 2m

  fulfilment:
    <<: *service
    command: [go, run, ./shop, run, -service, fulfilment, -listen, ":8080"]

  payments:
    <<: *service
    command: [go, run, ./shop, run, -service, payments, -listen, ":8080"]

  # It starts last, so that the others are bound to its events before the first order.
  storefront:
    <<: *service
    command: [go, run, ./shop, run, -service, storefront, -listen, ":8080"]
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      fulfilment: {condition: service_healthy}
      payments: {condition: service_healthy}

configs:
  pgmq:
    content: create extension if not exists pgmq;

volumes:
  go-modules:
  go-builds:
