{{- /* Rules between values. values.schema.json checks each value by itself. */ -}}
{{- $external := .Values.externalEtcd -}}
{{- $engine := .Values.exampleEngine -}}

{{- range $external.endpoints -}}
{{- if and (hasPrefix "http://" .) (not $external.plaintext) -}}
{{- fail (printf "The etcd endpoint %s is not encrypted. Use https://, or set externalEtcd.plaintext=true." .) -}}
{{- end -}}
{{- end -}}

{{- if and (not $external.endpoints) (or $external.caSecret $external.clientSecret $external.user $external.plaintext) -}}
{{- fail "externalEtcd has settings but no endpoints. Give externalEtcd.endpoints, or remove the settings to use the chart's etcd." -}}
{{- end -}}

{{- if ne (empty $external.user) (empty $external.passwordSecret) -}}
{{- fail "A login to etcd has two parts. Set both externalEtcd.user and externalEtcd.passwordSecret." -}}
{{- end -}}

{{- if ne (empty .Values.etcd.serverSecret) (empty .Values.etcd.clientSecret) -}}
{{- fail "etcd and the nodes must trust the same CA. Set both etcd.serverSecret and etcd.clientSecret, or neither." -}}
{{- end -}}

{{- if and .Values.metrics.serviceMonitor.enabled (not .Values.metrics.expose) -}}
{{- fail "Prometheus cannot reach a metrics port on loopback. Set metrics.expose=true, which serves the metrics on the hosts' network without a token or TLS." -}}
{{- end -}}

{{- if and .Values.metrics.prometheusRule.enabled (not .Values.metrics.serviceMonitor.enabled) -}}
{{- fail "The alert rules select the ServiceMonitor's targets. Set metrics.serviceMonitor.enabled=true." -}}
{{- end -}}

{{- if and .Values.http.enabled (not (and .Values.http.tokenSecret .Values.http.tlsSecret)) -}}
{{- fail "The HTTP port needs a token and a certificate. Set http.tokenSecret and http.tlsSecret." -}}
{{- end -}}

{{- $ports := list (int .Values.port) (int .Values.metrics.port) -}}
{{- if .Values.http.enabled }}{{ $ports = append $ports (int .Values.http.port) }}{{ end -}}
{{- if ne (len $ports) (len (uniq $ports)) -}}
{{- fail "Two ports are the same. Give port, metrics.port and http.port different numbers." -}}
{{- end -}}

{{- range append .Values.disk.paths .Values.stateFolder -}}
{{- if regexMatch "^/(var/cache|var/tmp|tmp|var/run|run)(/|$)" . -}}
{{- fail (printf "The host may delete %s, and hard pins with it. Put disk.paths and stateFolder under /var/lib or on a drive of their own." .) -}}
{{- end -}}
{{- end -}}

{{- $owners := dict
  "socket" "socketFolder" "socket-mode" "socketFolder" "memory" "memory" "disk" "disk.paths"
  "disk-size" "disk.size" "listen" "port" "cluster" "cluster" "token-file" "tokenSecret"
  "tenants" "tenantsSecret" "quota" "quotas" "metrics" "metrics.port" "http" "http.enabled"
  "http-token-file" "http.tokenSecret" "http-cert" "http.tlsSecret" "http-key" "http.tlsSecret"
  "reload-on-change" "quotas" -}}
{{- range $key, $_ := .Values.settings -}}
{{- with hasPrefix "etcd" $key | ternary "externalEtcd" (get $owners $key) -}}
{{- fail (printf "The chart manages settings.%s itself. Remove it, and see the value %s." $key .) -}}
{{- end -}}
{{- end -}}

{{- if and .Values.tenantsSecret (eq (get .Values.settings "transport" | toString) "ucx") -}}
{{- fail "UCX opens all of a node's memory to its clients, so it cannot confine a tenant. Remove tenantsSecret or settings.transport." -}}
{{- end -}}

{{- if $engine.enabled -}}
{{- if not (and $engine.image $engine.model) -}}
{{- fail "The example engine needs an image with vLLM and Tiffin, and a model. Set exampleEngine.image and exampleEngine.model." -}}
{{- end -}}
{{- /* With half of these, an engine that was meant to be confined would get the socket. */ -}}
{{- if and (or $engine.tenant $engine.tokenSecret) (not (and $engine.tenant $engine.tokenSecret .Values.tenantsSecret)) -}}
{{- fail "A tenant's engine needs a name and a token that the nodes know. Set exampleEngine.tenant, exampleEngine.tokenSecret and tenantsSecret." -}}
{{- end -}}
{{- end -}}
