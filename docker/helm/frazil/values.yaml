image:
  # Required: where you pushed the image of docker/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullSecrets: []

# A secret that exists already. Its keys become environment variables, and files in /etc/frazil-secret.
# Only the files follow a rotation. The settings below need the key API_TOKEN.
secret: frazil
# An account that exists already, such as one that is bound to a cloud role.
serviceAccount: ""
# For the workers and the compaction alike.
nodeSelector: {}
tolerations: []

replicas: 2
# `serve` takes its connectors over the API. `run` takes its tables from the settings.
command: serve
settings: |
  [kafka]
  brokers = "kafka:9092"

  # For each connector. The container's limit below leaves room for two.
  [memory]
  limit = "768MiB"

  [api]
  # All workers share it. Only the probes and the metrics answer without it.
  token = "${env:API_TOKEN}"
  # A connector may refer to the secret's keys that begin like this.
  allow_env = ["CONNECTOR_*"]
resources:
  requests: { cpu: "1", memory: 2Gi, ephemeral-storage: 2Gi }
  limits: { cpu: "4", memory: 2Gi, ephemeral-storage: 20Gi }

# Runs `frazil maintain` on a schedule, in pods of its own.
compaction:
  enabled: false
  schedule: "17 * * * *"
  shards: 4
  # By default all of Frazil's tables in the catalog.
  table: ""
  # Required: TOML with the catalog. Keep its memory.limit a fifth below the container's.
  settings: ""
  resources:
    requests: { cpu: "1", memory: 2Gi }
    limits: { cpu: "2", memory: 2Gi }
