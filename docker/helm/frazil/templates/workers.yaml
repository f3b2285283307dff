apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "frazil.name" . | quote }}
  labels: {{- include "frazil.workerLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "frazil.workerLabels" . | nindent 6 }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 1 }
  template:
    metadata:
      labels: {{- include "frazil.workerLabels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8083"
        prometheus.io/path: /metrics
        {{- if eq .Values.command "serve" }}
        # New settings replace the pods. `run` reloads its file instead.
        checksum/settings: {{ sha256sum .Values.settings | quote }}
        {{- end }}
    spec:
      {{- include "frazil.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: frazil
          {{- include "frazil.container" . | nindent 10 }}
          args: [{{ .Values.command }}, --config, /etc/frazil/worker.toml, --log-format, json]
          ports:
            - { name: http, containerPort: 8083 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "frazil.name" . | quote }}
  labels: {{- include "frazil.workerLabels" . | nindent 4 }}
spec:
  selector: {{- include "frazil.workerLabels" . | nindent 4 }}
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
  name: {{ include "frazil.name" . | quote }}
  labels: {{- include "frazil.workerLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "frazil.workerLabels" . | nindent 6 }}
