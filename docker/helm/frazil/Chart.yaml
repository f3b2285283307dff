apiVersion: v2
name: frazil
description: Keeps Apache Iceberg tables equal to the source tables of Debezium topics, exactly once
type: application
version: 0.1.0
appVersion: "0.1.0"
# For backoffLimitPerIndex in the compaction job.
kubeVersion: ">=1.29.0-0"
