# Runs a node on every host. Set the image, which the Dockerfile builds, and etcd's URL. Give etcd a user
# named tiffin (docs/operations/etcd.md), and make a certificate for the metrics port. Then:
#
#   kubectl create secret generic tiffin --from-literal=token="$(openssl rand -hex 32)" \
#     --from-literal=http-token="$(openssl rand -hex 32)" --from-file=http.crt --from-file=http.key \
#     --from-file=etcd-ca.pem --from-file=etcd-password
#   kubectl apply -f daemonset.yaml
#
# An engine's pod mounts the host's /run/tiffin, runs as root or in group 0, and is given the
# address /run/tiffin/tiffin.sock. After a change of the settings, run
# `kubectl rollout restart daemonset/tiffin`. `kubectl exec POD -- tiffin doctor` checks a host.
#
# Pod Security's "baseline" level forbids hostPath and hostNetwork. So this namespace and those of the
# engines need the label pod-security.kubernetes.io/enforce=privileged.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tiffin
data:
  tiffin.toml: |
    socket-mode = 660
    memory = "16GiB"
    disk = "/var/lib/tiffin/disk"
    disk-size = "100GiB"
    etcd = "https://etcd:2379"
    etcd-ca = "etcd-ca.pem"
    etcd-user = "tiffin"
    etcd-password-file = "etcd-password"
    http-token-file = "http-token"
    http-cert = "http.crt"
    http-key = "http.key"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tiffin
spec:
  selector:
    matchLabels: { app: tiffin }
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  # Time to restore copies before the next node restarts.
  minReadySeconds: 30
  template:
    metadata:
      labels: { app: tiffin }
    spec:
      # The last pod to be evicted from a host, since it may hold hard pins.
      priorityClassName: system-node-critical
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
        - { key: amd.com/gpu, operator: Exists, effect: NoSchedule }
      # The host's network keeps a node's address the same across restarts.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: 150
      containers:
        - name: tiffin
          image: tiffin:0.1.0
          command: [tiffin, serve]
          securityContext:
            # The hostPath folders are owned by root.
            runAsUser: 0
            runAsGroup: 0
            # The runtime's seccomp profile needs this to let the node place memory on NUMA nodes.
            capabilities: { drop: [ALL], add: [SYS_NICE] }
            allowPrivilegeEscalation: false
          env:
            - { name: TIFFIN_CONFIG, value: /etc/tiffin/tiffin.toml }
            # These are variables, not config keys, so that the other commands see them too.
            - { name: TIFFIN_SOCKET, value: /run/tiffin/tiffin.sock }
            - { name: TIFFIN_TOKEN_FILE, value: /etc/tiffin/token }
            # The node lists its drives in /var/lib/tiffin, to detect one that is not mounted.
            - { name: XDG_STATE_HOME, value: /var/lib }
            - name: HOST_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            # The brackets work for both IPv4 and IPv6.
            - { name: TIFFIN_LISTEN, value: "[$(HOST_IP)]:7420" }
            - { name: TIFFIN_HTTP, value: "[$(HOST_IP)]:7421" }
            - name: TIFFIN_HOST_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          resources:
            # The index and the cluster's records come on top of `memory`.
            requests: { cpu: "2", memory: 20Gi }
            limits: { memory: 20Gi }
          # A starting node reads its disks' records. This probe allows it half an hour.
          startupProbe:
            exec: { command: [tiffin, stats] }
            timeoutSeconds: 6
            failureThreshold: 180
          livenessProbe:
            exec: { command: [tiffin, stats] }
            timeoutSeconds: 6
            failureThreshold: 12
          # A rollout stops at a node that has not joined its cluster.
          readinessProbe:
            exec: { command: [sh, -c, "tiffin metrics | grep -qx 'tiffin_healthy 1'"] }
            timeoutSeconds: 6
          volumeMounts:
            - { name: socket, mountPath: /run/tiffin }
            - { name: disk, mountPath: /var/lib/tiffin }
            - { name: settings, mountPath: /etc/tiffin, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/tiffin, type: DirectoryOrCreate }
        - name: disk
          hostPath: { path: /var/lib/tiffin, type: DirectoryOrCreate }
        - name: settings
          projected:
            sources: [{ configMap: { name: tiffin } }, { secret: { name: tiffin } }]
