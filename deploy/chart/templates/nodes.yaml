{{- $name := include "tiffin.name" . -}}
{{- $component := list . "node" -}}
{{- $memory := add (include "tiffin.mebibytes" .Values.memory) (include "tiffin.mebibytes" .Values.memoryOverhead) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | nindent 4 }}
data:
  tiffin.toml: |
    {{- include "tiffin.config" . | nindent 4 }}
    {{- with .Values.quotas }}

    [quota]
    {{- range $namespace, $size := . }}
    {{ toJson $namespace }} = "{{ $size }}B"
    {{- end }}
    {{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tiffin.selector" $component | nindent 6 }}
  # The default for a rolling update is one pod at a time, and the old pod stops first.
  updateStrategy:
    type: {{ .Values.updateStrategy }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  template:
    metadata:
      labels: {{- include "tiffin.labels" $component | nindent 8 }}
      annotations:
        # A changed setting restarts the nodes. Quotas are left out, since a node reloads them.
        checksum/config: {{ include "tiffin.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # The host's network keeps a node's address the same across restarts.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # The variables of a Service named tiffin-* would look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      {{- range $key := list "priorityClassName" "serviceAccountName" "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: tiffin
          image: {{ include "tiffin.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [tiffin, serve]
          securityContext:
            # The hostPath folders are owned by root.
            runAsUser: 0
            runAsGroup: 0
            # The runtime's seccomp profile needs this to let the node place memory on NUMA nodes.
            capabilities: { drop: [ALL], add: [SYS_NICE] }
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          # These are variables, not flags, so that `kubectl exec POD -- tiffin ...` sees them too.
          env:
            - { name: TIFFIN_CONFIG, value: /etc/tiffin/tiffin.toml }
            - { name: TIFFIN_SOCKET, value: /run/tiffin/tiffin.sock }
            - { name: XDG_STATE_HOME, value: /var/lib }
            - name: HOST_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            # The brackets work for both IPv4 and IPv6.
            - { name: TIFFIN_LISTEN, value: "[$(HOST_IP)]:{{ int .Values.port }}" }
            - name: TIFFIN_METRICS
              value: "{{ .Values.metrics.expose | ternary "[$(HOST_IP)]" "127.0.0.1" }}:{{ int .Values.metrics.port }}"
            {{- if .Values.http.enabled }}
            - { name: TIFFIN_HTTP, value: "[$(HOST_IP)]:{{ int .Values.http.port }}" }
            {{- end }}
            {{- if not (hasKey .Values.settings "host-name") }}
            - name: TIFFIN_HOST_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: data, containerPort: {{ int .Values.port }} }
            - { name: metrics, containerPort: {{ int .Values.metrics.port }} }
            {{- if .Values.http.enabled }}
            - { name: https, containerPort: {{ int .Values.http.port }} }
            {{- end }}
          resources:
            requests: { cpu: {{ quote .Values.cpu }}, memory: {{ $memory }}Mi }
            limits: { memory: {{ $memory }}Mi }
          # The port opens only after the node has scanned its drives.
          startupProbe:
            {{- include "tiffin.probe" (list . "/health") | nindent 12 }}
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          # A restart empties the memory, so only a node that hangs for a minute gets one.
          livenessProbe:
            {{- include "tiffin.probe" (list . "/health") | nindent 12 }}
            failureThreshold: 12
          # A rollout stops at a new pod that is not ready, but replaces all old ones that are not
          # ready at once. So an election in etcd, which all nodes notice, must not count.
          readinessProbe:
            {{- include "tiffin.probe" (list . "/ready") | nindent 12 }}
            failureThreshold: 6
          volumeMounts:
            - { name: settings, mountPath: /etc/tiffin, readOnly: true }
            - { name: socket, mountPath: /run/tiffin }
            - { name: state, mountPath: /var/lib/tiffin }
            {{- range $number, $path := .Values.disk.paths }}
            - { name: disk-{{ $number }}, mountPath: {{ quote $path }} }
            {{- end }}
      volumes:
        - name: settings
          projected:
            defaultMode: 0400
            sources:
              - configMap: { name: {{ $name }} }
              {{- range $file, $source := include "tiffin.secretFiles" . | fromYaml }}
              - secret:
                  name: {{ first $source | quote }}
                  items: [{ key: {{ last $source }}, path: secrets/{{ $file }} }]
              {{- end }}
        - name: socket
          hostPath: { path: {{ quote .Values.socketFolder }}, type: DirectoryOrCreate }
        - name: state
          hostPath: { path: {{ quote .Values.stateFolder }}, type: DirectoryOrCreate }
        {{- range $number, $path := .Values.disk.paths }}
        - name: disk-{{ $number }}
          hostPath: { path: {{ quote $path }}, type: DirectoryOrCreate }
        {{- end }}
