package pgmqpubsub

// Validate returns the error that [NewPublisher] would for these settings,
// without a database.
func (c PublisherConfig) Validate() error {
	_, err := c.prepare()
	return err
}

// Validate returns the error that [NewSubscriber] would for these settings,
// without a database.
func (c SubscriberConfig) Validate() error {
	_, err := c.prepare()
	return err
}
