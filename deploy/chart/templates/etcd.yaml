{{- if not .Values.externalEtcd.endpoints }}
{{- $name := print (include "tiffin.name" .) "-etcd" }}
{{- $component := list . "etcd" }}
{{- $domain := include "tiffin.etcdDomain" . }}
{{- $replicas := int .Values.etcd.replicas }}
{{- $peers := list }}
{{- range include "tiffin.etcdMembers" . | splitList " " }}
{{- $peers = printf "%s=https://%s.%s:2380" . . $domain | append $peers }}
{{- end }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $installed := dig "metadata" "annotations" "tiffin/members" $replicas . | int }}
{{- if ne $installed $replicas }}
{{- fail (printf "etcd was installed with %d members, and the chart cannot add or remove one. Set etcd.replicas=%d." $installed $installed) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | nindent 4 }}
spec:
  clusterIP: None
  # The members must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: {{- include "tiffin.selector" $component | nindent 4 }}
  ports:
    - { name: client, port: 2379 }
    - { name: peer, port: 2380 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | nindent 4 }}
  annotations:
    tiffin/members: {{ quote $replicas }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $replicas }}
  podManagementPolicy: Parallel
  # A single member's restart is an outage, which must not coincide with the nodes' rollout.
  updateStrategy:
    type: {{ eq $replicas 1 | ternary "OnDelete" "RollingUpdate" }}
  selector:
    matchLabels: {{- include "tiffin.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tiffin.labels" $component | nindent 8 }}
    spec:
      # etcd reads the variables of a Service named etcd as its settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        # Otherwise each start would open the data folder to the group, and etcd may refuse that.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" }}
      {{- with get $.Values.etcd $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "tiffin.selector" $component | nindent 20 }}
      containers:
        - name: etcd
          image: {{ .Values.etcd.image | default (include "tiffin.image" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --advertise-client-urls=https://$(POD_NAME).{{ $domain }}:2379
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $domain }}:2380
            - --initial-cluster={{ join "," $peers }}
            - --client-cert-auth
            - --trusted-ca-file=/etc/etcd/ca.crt
            - --cert-file=/etc/etcd/tls.crt
            - --key-file=/etc/etcd/tls.key
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/etc/etcd/ca.crt
            - --peer-cert-file=/etc/etcd/tls.crt
            - --peer-key-file=/etc/etcd/tls.key
            # Old revisions would otherwise fill etcd, and then no node could join.
            - --auto-compaction-retention=1h
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            # For the probe, and for `kubectl exec POD -- etcdctl ...`.
            - { name: ETCDCTL_ENDPOINTS, value: "https://$(POD_NAME).{{ $domain }}:2379" }
            - { name: ETCDCTL_CACERT, value: /etc/etcd/ca.crt }
            - { name: ETCDCTL_CERT, value: /etc/etcd/tls.crt }
            - { name: ETCDCTL_KEY, value: /etc/etcd/tls.key }
          ports:
            - { name: client, containerPort: 2379 }
            - { name: peer, containerPort: 2380 }
          securityContext:
            capabilities: { drop: [ALL] }
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          resources: {{- toYaml .Values.etcd.resources | nindent 12 }}
          # There is no liveness probe: this check fails without a quorum, which a restart cannot fix.
          readinessProbe:
            exec: { command: [etcdctl, endpoint, health] }
            timeoutSeconds: 6
          volumeMounts:
            - { name: data, mountPath: /var/lib/etcd }
            - { name: tls, mountPath: /etc/etcd, readOnly: true }
      volumes:
        - name: tls
          projected:
            defaultMode: 0440
            sources:
              - secret: { name: {{ include "tiffin.etcdServerSecret" . | quote }} }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ .Values.etcd.storage }} }
{{- if gt $replicas 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "tiffin.labels" $component | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tiffin.selector" $component | nindent 6 }}
{{- end }}
{{- end }}
