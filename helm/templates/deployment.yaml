{{- range $pool := include "sim.pools" . | fromJsonArray }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
  labels: {{- include "sim.labels" $ | nindent 4 }}
  {{- if .vllmRender }}
  annotations:
    inference-sim/notice: vllmRender starts no sidecar, because the simulator tokenizes in process
  {{- end }}
spec:
  replicas: {{ int .replicaCount }}
  selector:
    matchLabels: {{- toYaml .selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge dict .selector (.podLabels | default dict) (include "sim.labels" $ | fromYaml) | toYaml | nindent 8 }}
      annotations: {{- .podAnnotations | default dict | merge (dict "checksum/config" (sha256sum .configFile)) | toYaml | nindent 8 }}
    spec:
      {{- range $key, $value := pick . "imagePullSecrets" "initContainers" "nodeSelector" "affinity" "tolerations" }}
      {{- if $value }}
      {{ $key }}: {{- toYaml $value | nindent 8 }}
      {{- end }}
      {{- end }}
      securityContext: {{- toYaml .podSecurityContext | nindent 8 }}
      containers:
        - name: llm-d-inference-sim
          image: {{ .image.repository }}:{{ .image.tag | default $.Chart.AppVersion | toJson | trimAll "\"" }}
          imagePullPolicy: {{ .image.pullPolicy }}
          args: {{- .extraArgs | default list | concat (list "--config" "/config/config.yaml") | toYaml | nindent 12 }}
          env:
            {{- range $name, $field := dict "POD_IP" "status.podIP" "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" }}
            - name: {{ $name }}
              valueFrom: {fieldRef: {fieldPath: {{ $field }}}}
            {{- end }}
            {{- with .extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            {{- range $rank, $name := .portNames }}
            - {name: {{ $name }}, containerPort: {{ add $pool.port $rank }}}
            {{- if $pool.grpcPort }}
            - {name: grpc-{{ $rank }}, containerPort: {{ add $pool.grpcPort $rank }}}
            {{- end }}
            {{- end }}
          {{- range $probe, $path := dict "startup" "/health" "liveness" "/health" "readiness" "/health/ready" }}
          {{ $probe }}Probe:
            {{- if $pool.needsClientCertificate }}{{/* which the kubelet does not have */}}
            tcpSocket: {port: http}
            {{- else }}
            httpGet: {path: {{ $path }}, port: http, scheme: {{ $pool.tls | ternary "HTTPS" "HTTP" }}}
            {{- end }}
            {{- with get ($pool.probes | default dict) $probe }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
          resources: {{- toYaml .resources | nindent 12 }}
          securityContext: {{- toYaml .securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            {{- with .volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: config, configMap: {name: {{ .name }}-config}}
        - {name: scratch, emptyDir: {}}
        {{- with .volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
