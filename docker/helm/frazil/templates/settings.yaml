apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "frazil.name" . | quote }}
  labels: {{- include "frazil.workerLabels" . | nindent 4 }}
data:
  worker.toml: {{ quote .Values.settings }}
  {{- if .Values.compaction.enabled }}
  compaction.toml: {{ required "Set compaction.settings to TOML that names the catalog." .Values.compaction.settings | quote }}
  {{- end }}
