{{- if .Values.compaction.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "frazil.name" . }}-compaction
  labels: {{- include "frazil.compactionLabels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.compaction.schedule }}
  # Two runs would rewrite the same files, and one would lose its work.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      completionMode: Indexed
      completions: {{ .Values.compaction.shards }}
      parallelism: {{ .Values.compaction.shards }}
      backoffLimitPerIndex: 2
      template:
        metadata:
          labels: {{- include "frazil.compactionLabels" . | nindent 12 }}
        spec:
          {{- include "frazil.pod" . | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: frazil
              {{- include "frazil.container" . | nindent 14 }}
              args:
                - maintain
                {{- with .Values.compaction.table }}
                - {{ quote . }}
                {{- end }}
                - --config
                - /etc/frazil/compaction.toml
                - --shard=$(SHARD)/{{ .Values.compaction.shards }}
                - --set=maintenance.compact=true
                - --log-format=json
              env:
                - name: SHARD
                  valueFrom:
                    fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" }
              resources: {{- toYaml .Values.compaction.resources | nindent 16 }}
{{- end }}
