"""The one place that builds Debezium's events, and encodes them as Kafka records and dumps."""
