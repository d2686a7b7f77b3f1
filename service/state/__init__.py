"""What every process shares: the database, the store and the queues."""
