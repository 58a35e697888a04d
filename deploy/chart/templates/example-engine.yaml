{{- $engine := .Values.exampleEngine }}
{{- if $engine.enabled }}
{{- $name := print (include "tiffin.name" .) "-engine" }}
{{- $component := list . "engine" }}
{{- $settings := dict "address" "/run/tiffin/tiffin.sock" }}
{{- if $engine.tenant }}
{{- $address := printf "tcp://[$(HOST_IP)]:%d" (int .Values.port) }}
{{- $settings = dict "address" $address "token_file" "/etc/tiffin/token" "namespace" $engine.tenant }}
{{- end }}
{{- $connector := dict
  "kv_connector" "TiffinConnector" "kv_connector_module_path" "tiffin.vllm" "kv_role" "kv_both"
  "kv_connector_extra_config" $settings }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | nindent 4 }}
spec:
  replicas: {{ int $engine.replicas }}
  selector:
    matchLabels: {{- include "tiffin.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tiffin.labels" $component | nindent 8 }}
    spec:
      # vLLM reads VLLM_PORT, which a Service named vllm would set.
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- if not $engine.tenant }}
      # The socket is open to the node's group.
      securityContext: { supplementalGroups: [0] }
      {{- end }}
      {{- /* The same hosts as the nodes, since an engine uses the node on its own host. */}}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: vllm
          image: {{ quote $engine.image }}
          command:
            - vllm
            - serve
            - {{ quote $engine.model }}
            - --kv-transfer-config
            - {{ toJson $connector | quote }}
            {{- range $engine.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: HOST_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            {{- with $engine.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          resources: {{- toYaml $engine.resources | nindent 12 }}
          readinessProbe:
            httpGet: { port: http, path: /health }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            {{- if $engine.tenant }}
            - { name: token, mountPath: /etc/tiffin, readOnly: true }
            {{- else }}
            # The folder and not the socket, which a restarted node replaces.
            - { name: socket, mountPath: /run/tiffin, readOnly: true }
            {{- end }}
      volumes:
        # For vLLM's own processes. Tiffin does not use /dev/shm.
        - name: shm
          emptyDir: { medium: Memory }
        {{- if $engine.tenant }}
        - name: token
          projected:
            sources:
              - secret: { name: {{ quote $engine.tokenSecret }}, items: [{ key: token, path: token }] }
        {{- else }}
        - name: socket
          hostPath: { path: {{ quote .Values.socketFolder }}, type: DirectoryOrCreate }
        {{- end }}
{{- end }}
