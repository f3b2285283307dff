# Two workers of `frazil serve`. Set the image and the addresses, and create the secret first:
#   kubectl create secret generic frazil --from-literal=API_TOKEN="$(openssl rand -hex 24)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: frazil
  labels: { app.kubernetes.io/name: frazil }
data:
  worker.toml: |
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
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: frazil
  labels: { app.kubernetes.io/name: frazil }
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: frazil }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: frazil }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8083"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A worker begins no new cut later than 20 seconds after the signal.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: frazil
          image: registry.example.com/frazil:0.1.0
          args: [serve, --config, /etc/frazil/worker.toml, --log-format, json]
          envFrom:
            - secretRef: { name: frazil }
          ports:
            - { name: http, containerPort: 8083 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 2Gi, ephemeral-storage: 2Gi }
            limits: { cpu: "4", memory: 2Gi, ephemeral-storage: 20Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/frazil, readOnly: true }
            - { name: state, mountPath: /tmp }
      volumes:
        - name: settings
          configMap: { name: frazil }
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: frazil
  labels: { app.kubernetes.io/name: frazil }
spec:
  selector: { app.kubernetes.io/name: frazil }
  # A stuck table makes its worker unready, and that is when the API is needed most.
  publishNotReadyAddresses: true
  # Each worker reports the failures that it has met itself.
  sessionAffinity: ClientIP
  ports:
    - { name: http, port: 8083, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: frazil
  labels: { app.kubernetes.io/name: frazil }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: frazil }
