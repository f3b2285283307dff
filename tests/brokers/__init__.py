"""Frazil on Apache Kafka: topics, offsets, several workers, and Debezium itself."""
