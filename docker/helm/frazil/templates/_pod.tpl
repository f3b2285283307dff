{{/* A CronJob's name has at most 52 characters, and the compaction's adds 11 to this one. */}}
{{- define "frazil.name" -}}
{{ .Release.Name | trunc 41 | trimSuffix "-" }}
{{- end }}

{{- define "frazil.workerLabels" -}}
app.kubernetes.io/name: frazil
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Another name, so that the workers' Service and disruption budget do not select these pods. */}}
{{- define "frazil.compactionLabels" -}}
app.kubernetes.io/name: frazil-compaction
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "frazil.pod" -}}
{{- with .Values.serviceAccount -}}
serviceAccountName: {{ quote . }}
{{ end -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{ end -}}
{{- with .Values.nodeSelector -}}
nodeSelector: {{ toJson . }}
{{ end -}}
{{- with .Values.tolerations -}}
tolerations: {{ toJson . }}
{{ end -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  fsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
volumes:
  - name: settings
    configMap: { name: {{ include "frazil.name" . | quote }} }
  - name: secret
    secret: { secretName: {{ quote .Values.secret }} }
  - name: state
    emptyDir: {}
{{- end }}

{{- define "frazil.container" -}}
image: "{{ required "Set image.repository to where you pushed Frazil's image." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
envFrom:
  - secretRef: { name: {{ quote .Values.secret }} }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
volumeMounts:
  - { name: settings, mountPath: /etc/frazil, readOnly: true }
  - { name: secret, mountPath: /etc/frazil-secret, readOnly: true }
  - { name: state, mountPath: /tmp }
{{- end }}
