{{- $name := include "tiffin.name" . }}
{{- $component := list . "node" }}
{{- $metrics := .Values.metrics }}
{{- if $metrics.expose }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | nindent 4 }}
spec:
  clusterIP: None
  # The metrics of a node that is not ready say why.
  publishNotReadyAddresses: true
  selector: {{- include "tiffin.selector" $component | nindent 4 }}
  ports:
    - { name: metrics, port: {{ int $metrics.port }}, targetPort: metrics }
{{- end }}
{{- if $metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | fromYaml | merge (dict) $metrics.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tiffin.selector" $component | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      interval: {{ $metrics.serviceMonitor.interval }}
      relabelings:
        # A node's series then keep their labels when its pod is replaced.
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
        - { action: labeldrop, regex: pod }
{{- end }}
{{- if $metrics.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | fromYaml | merge (dict) $metrics.prometheusRule.labels | toYaml | nindent 4 }}
{{- /* The operator names the job after the Service. */}}
{{- $targets := printf "job=%q,namespace=%q" $name .Release.Namespace }}
spec: {{- .Files.Get "alerts.yaml" | replace "job=\"tiffin\"" $targets | fromYaml | toYaml | nindent 2 }}
{{- end }}
