# PostgreSQL -> Debezium -> Redpanda -> Frazil -> Iceberg on S3, with a shop that keeps trading.
# For trying things out: the passwords are public, and every port is on loopback. docs/deployment.md has the commands.
name: frazil

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: postgres
    volumes:
      - ./compose/shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
    healthcheck:
      # Over TCP, which is closed while the first start's scripts run.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 60

  shop:
    image: postgres:17
    command: [psql, --quiet, --command, CALL trade()]
    init: true
    environment:
      PGHOST: postgres
      PGDATABASE: shop
      PGUSER: postgres
      PGPASSWORD: postgres
    depends_on:
      postgres: { condition: service_healthy }

  redpanda:
    image: redpandadata/redpanda:v25.2.1
    command: [redpanda, start, --mode=dev-container, --smp=1, --advertise-kafka-addr=redpanda:9092]
    healthcheck:
      test: [CMD, rpk, cluster, info]
      interval: 2s
      retries: 60

  debezium:
    image: quay.io/debezium/connect:3.6
    environment:
      BOOTSTRAP_SERVERS: redpanda:9092
      GROUP_ID: debezium
      CONFIG_STORAGE_TOPIC: debezium-configs
      OFFSET_STORAGE_TOPIC: debezium-offsets
      STATUS_STORAGE_TOPIC: debezium-statuses
    depends_on:
      postgres: { condition: service_healthy }
      redpanda: { condition: service_healthy }

  register:
    image: curlimages/curl:8.16.0
    command: >-
      --fail-with-body --silent --show-error --retry 90 --retry-delay 2 --retry-all-errors
      --request PUT --json @/debezium.json http://debezium:8083/connectors/shop/config
    volumes:
      - ./compose/debezium.json:/debezium.json:ro
    depends_on: [debezium]

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=200 -s3 -s3.config=/s3.json
    volumes:
      - ./compose/s3.json:/s3.json:ro
    ports: ["127.0.0.1:8333:8333"]

  bucket:
    image: amazon/aws-cli:2.31.0
    entrypoint: [sh, -c, "until aws s3 ls s3://lake || aws s3 mb s3://lake; do sleep 2; done"]
    environment: &s3-keys
      AWS_ACCESS_KEY_ID: frazil
      AWS_SECRET_ACCESS_KEY: not-a-secret
      AWS_REGION: us-east-1
      AWS_ENDPOINT_URL: http://s3:8333
    depends_on: [s3]

  catalog:
    image: apache/iceberg-rest-fixture:1.10.1
    environment:
      <<: *s3-keys
      CATALOG_WAREHOUSE: s3://lake/
      CATALOG_IO__IMPL: org.apache.iceberg.aws.s3.S3FileIO
      CATALOG_S3_ENDPOINT: http://s3:8333
      CATALOG_S3_PATH__STYLE__ACCESS: "true"
    ports: ["127.0.0.1:8181:8181"]
    depends_on:
      bucket: { condition: service_completed_successfully }

  frazil:
    image: frazil
    build: { context: .., dockerfile: docker/Dockerfile }
    command: [run]
    environment:
      <<: *s3-keys
      FRAZIL_CONFIG: /etc/frazil/frazil.toml
      # The password of the status page and the API, with any user name. Export FRAZIL_API_TOKEN for one of your own.
      API_TOKEN: ${FRAZIL_API_TOKEN:-token-for-trying-out}
    volumes:
      - ./compose/frazil.toml:/etc/frazil/frazil.toml:ro
    ports: ["127.0.0.1:8083:8083"]
    restart: unless-stopped
    stop_grace_period: 1m
    depends_on: [redpanda, catalog]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboard.json
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./monitoring/dashboard.json:/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]
