package transport_test

import (
	"database/sql"
	"os"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"

	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

func ExampleNeighbour_sql() {
	config, logger := transport.Config{Service: "billing"}, watermill.NopLogger{}
	db, err := sql.Open("pgx", os.Getenv("CRM_DATABASE_URL"))
	check(err)
	defer db.Close()

	subscriber, err := wsql.NewSubscriber(db, wsql.SubscriberConfig{
		ConsumerGroup:    "billing",
		SchemaAdapter:    wsql.DefaultPostgreSQLSchema{},
		OffsetsAdapter:   wsql.DefaultPostgreSQLOffsetsAdapter{},
		InitializeSchema: true,
	}, logger)
	check(err)
	defer subscriber.Close()
	publisher, err := wsql.NewPublisher(db, wsql.PublisherConfig{
		SchemaAdapter: wsql.DefaultPostgreSQLSchema{}, AutoInitializeSchema: true,
	}, logger)
	check(err)
	defer publisher.Close()

	config.Neighbours = []transport.Neighbour{{Subscriber: subscriber, Topics: []string{"crm.signed-up"}}}
	config.Forwarder.Destinations = []outboxforwarder.Destination{{Name: "crm", Publisher: publisher}}
	check(config.Validate())
}

func ExampleNeighbour_amqp() {
	config, logger, url := transport.Config{Service: "billing"}, watermill.NopLogger{}, os.Getenv("CRM_AMQP_URL")

	stock := wamqp.NewDurableQueueConfig(url)
	subscriber, err := wamqp.NewSubscriber(stock, logger)
	check(err)
	defer subscriber.Close()
	stock.Publish.ConfirmDelivery = true // Or the outbox lets go of what the broker may not have.
	publisher, err := wamqp.NewPublisher(stock, logger)
	check(err)
	defer publisher.Close()

	config.Neighbours = []transport.Neighbour{{Subscriber: subscriber, Topics: []string{"crm.signed-up"}}}
	config.Forwarder.Destinations = []outboxforwarder.Destination{{Name: "crm", Publisher: publisher}}
	check(config.Validate())
}
