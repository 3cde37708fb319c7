{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sim.fullname" . }}-dashboard
  labels: {{- include "sim.labels" . | fromYaml | merge dict (.Values.dashboard.labels | default dict) | toYaml | nindent 4 }}
data: {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
