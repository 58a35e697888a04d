{{- define "tiffin.name" -}}
{{- $name := contains "tiffin" .Release.Name | ternary .Release.Name (print .Release.Name "-tiffin") -}}
{{- /* A StatefulSet's name may have 52 characters, and etcd's adds five to this one. */ -}}
{{- if gt (len $name) 47 -}}
{{- fail (printf "The name %s is too long for etcd's pods. Choose a release name of up to 40 characters." $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* Takes the root context and the component's name. */}}
{{- define "tiffin.selector" -}}
app.kubernetes.io/name: tiffin
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "tiffin.labels" -}}
{{ include "tiffin.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "tiffin.image" -}}
{{- $advice := "image.repository is not set. Build the Dockerfile, push the image to your registry, and give its name here." -}}
{{ required $advice .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "tiffin.mebibytes" -}}
{{- mul (regexFind "^[0-9]+" . | atoi) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) -}}
{{- end -}}

{{- define "tiffin.tokenSecret" -}}
{{ .Values.tokenSecret | default (print (include "tiffin.name" .) "-token") }}
{{- end -}}

{{- define "tiffin.etcdServerSecret" -}}
{{ .Values.etcd.serverSecret | default (print (include "tiffin.name" .) "-etcd-server") }}
{{- end -}}

{{- define "tiffin.etcdClientSecret" -}}
{{ .Values.etcd.clientSecret | default (print (include "tiffin.name" .) "-etcd-client") }}
{{- end -}}

{{/* What follows a pod's name in the DNS name of a member of the chart's etcd. */}}
{{- define "tiffin.etcdDomain" -}}
{{ include "tiffin.name" . }}-etcd.{{ .Release.Namespace }}.svc
{{- end -}}

{{/* The members' pod names, separated by spaces. */}}
{{- define "tiffin.etcdMembers" -}}
{{- range $number := until (int .Values.etcd.replicas) -}}
{{ if $number }} {{ end }}{{ include "tiffin.name" $ }}-etcd-{{ $number }}
{{- end -}}
{{- end -}}

{{/*
The files that a node gets from Secrets: for each config key, the Secret and its key. Each file is
named after its config key.
*/}}
{{- define "tiffin.secretFiles" -}}
token-file: [{{ include "tiffin.tokenSecret" . | quote }}, token]
{{- with .Values.tenantsSecret }}
tenants: [{{ quote . }}, tenants.toml]
{{- end }}
{{- $external := .Values.externalEtcd }}
{{- $own := empty $external.endpoints | ternary (include "tiffin.etcdClientSecret" .) "" }}
{{- with $own | default $external.caSecret }}
etcd-ca: [{{ quote . }}, ca.crt]
{{- end }}
{{- with $own | default $external.clientSecret }}
etcd-cert: [{{ quote . }}, tls.crt]
etcd-key: [{{ quote . }}, tls.key]
{{- end }}
{{- with $external.passwordSecret }}
etcd-password-file: [{{ quote . }}, password]
{{- end }}
{{- if .Values.http.enabled }}
http-token-file: [{{ quote .Values.http.tokenSecret }}, token]
http-cert: [{{ quote .Values.http.tlsSecret }}, tls.crt]
http-key: [{{ quote .Values.http.tlsSecret }}, tls.key]
{{- end }}
{{- end -}}

{{/* The part of the config file that a node reads only when it starts. */}}
{{- define "tiffin.config" -}}
socket-mode = 660
{{- /* The kubelet updates mounted files, but sends no signal. */}}
reload-on-change = true
memory = "{{ .Values.memory }}B"
{{- with .Values.disk.paths }}
disk = {{ toJson . }}
disk-size = "{{ $.Values.disk.size }}B"
{{- end }}
cluster = {{ toJson .Values.cluster }}
{{- $urls := .Values.externalEtcd.endpoints }}
{{- if not $urls }}
{{- range include "tiffin.etcdMembers" . | splitList " " }}
{{- $urls = printf "https://%s.%s:2379" . (include "tiffin.etcdDomain" $) | append $urls }}
{{- end }}
{{- end }}
etcd = {{ join "," $urls | toJson }}
{{- with .Values.externalEtcd.user }}
etcd-user = {{ toJson . }}
{{- end }}
{{- if .Values.externalEtcd.plaintext }}
etcd-plaintext = true
{{- end }}
{{- range $key, $_ := include "tiffin.secretFiles" . | fromYaml }}
{{ $key }} = "secrets/{{ $key }}"
{{- end }}
{{- /* toToml would write 5 as 5.0, which a node refuses as a count. */}}
{{- range $key, $value := .Values.settings }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end -}}

{{- define "tiffin.probe" -}}
httpGet:
  {{- if not (first .).Values.metrics.expose }}
  # The kubelet shares the host's loopback with this pod.
  host: 127.0.0.1
  {{- end }}
  port: metrics
  path: {{ last . }}
periodSeconds: 5
timeoutSeconds: 5
{{- end -}}
