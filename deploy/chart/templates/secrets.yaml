{{- /*
The Secrets are hooks, and are rendered only while they do not exist. Helm does not manage what a
hook has created, so no upgrade, rollback or uninstallation changes them.
*/ -}}
{{- define "tiffin.newSecret" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}
  labels: {{- include "tiffin.labels" (list .root "secret") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
data:
  {{- range $key, $value := .data }}
  {{ $key }}: {{ b64enc $value }}
  {{- end }}
{{- end }}

{{- $namespace := .Release.Namespace }}
{{- $makesToken := not .Values.tokenSecret }}
{{- $makesCertificates := not (or .Values.externalEtcd.endpoints .Values.etcd.serverSecret) }}

{{- if or $makesToken $makesCertificates }}
{{- /* Every cluster has this namespace, so only a lookup without a cluster misses it. */}}
{{- if not (lookup "v1" "Namespace" "" "kube-system") }}
{{- fail "Helm cannot see the cluster (as in `helm template` and Argo CD), so each rendering would make new secrets. Create them yourself. Set tokenSecret, and either externalEtcd.endpoints or etcd.serverSecret and etcd.clientSecret." }}
{{- end }}
{{- end }}

{{- $token := include "tiffin.tokenSecret" . }}
{{- if and $makesToken (not (lookup "v1" "Secret" $namespace $token)) }}
{{- if .Release.IsUpgrade }}
{{- fail (printf "The Secret %s does not exist, and a node with a new token could not join the running ones. Create it with their token in the key `token`, or set tokenSecret." $token) }}
{{- end }}
{{- include "tiffin.newSecret" (dict "root" . "name" $token "data" (dict "token" (randAlphaNum 64))) }}
{{- end }}

{{- if $makesCertificates }}
{{- $server := include "tiffin.etcdServerSecret" . }}
{{- $client := include "tiffin.etcdClientSecret" . }}
{{- $hasServer := lookup "v1" "Secret" $namespace $server | empty | not }}
{{- $hasClient := lookup "v1" "Secret" $namespace $client | empty | not }}
{{- if ne $hasServer $hasClient }}
{{- fail (printf "Only one of the Secrets %s and %s exists, and the key of their CA was not kept. Restore the other one, or delete both to get new certificates." $server $client) }}
{{- end }}
{{- if not $hasServer }}
{{- $days := 3650 }}
{{- $ca := genCA "tiffin-etcd-ca" $days }}
{{- /* The Secrets outlive the release, so they name the most members that the next one may have. */}}
{{- $names := list "localhost" }}
{{- range until 5 }}
{{- $names = printf "%s-etcd-%d.%s" (include "tiffin.name" $) . (include "tiffin.etcdDomain" $) | append $names }}
{{- end }}
{{- $pairs := dict
  $server (genSignedCert "tiffin-etcd" (list "127.0.0.1") $names $days $ca)
  $client (genSignedCert "tiffin-node" nil nil $days $ca) }}
{{- range $name, $pair := $pairs }}
{{- include "tiffin.newSecret" (dict "root" $ "name" $name "data" (dict "ca.crt" $ca.Cert "tls.crt" $pair.Cert "tls.key" $pair.Key)) }}
{{- end }}
{{- end }}
{{- end }}
