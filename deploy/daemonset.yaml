# A node on every host. Set the image, which the Dockerfile builds, and etcd's URL. Then:
#
#   kubectl create secret generic tiffin --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f daemonset.yaml
#
# An engine's pod mounts the host's /run/tiffin, runs as root or in group 0, and is given the
# address /run/tiffin/tiffin.sock. After a change of the settings, run
# `kubectl rollout restart daemonset/tiffin`. `kubectl exec POD -- tiffin doctor` checks a host.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tiffin
data:
  tiffin.toml: |
    socket-mode = 660
    memory = "16GiB"
    disk = "/var/cache/tiffin"
    disk-size = "100GiB"
    etcd = "http://etcd:2379"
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
  # Time to restore copies before the next node goes.
  minReadySeconds: 30
  template:
    metadata:
      labels: { app: tiffin }
    spec:
      # So that a node keeps its address, and its host refuses connections while it is down.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: 120
      containers:
        - name: tiffin
          image: tiffin:0.1.0
          command: [tiffin, serve]
          securityContext:
            # The hosts' folders are root's.
            runAsUser: 0
            runAsGroup: 0
            # The runtime's seccomp profile needs this to let the node place memory on NUMA nodes.
            capabilities: { add: [SYS_NICE] }
          env:
            - { name: TIFFIN_CONFIG, value: /etc/tiffin/tiffin.toml }
            # Here, so that the other commands find them too.
            - { name: TIFFIN_SOCKET, value: /run/tiffin/tiffin.sock }
            - { name: TIFFIN_TOKEN_FILE, value: /etc/tiffin/token }
            - name: HOST_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            - { name: TIFFIN_LISTEN, value: "$(HOST_IP):7420" }
            - name: TIFFIN_HOST_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          resources:
            # The index and the cluster's records come on top of `memory`.
            requests: { cpu: "2", memory: 20Gi }
            limits: { memory: 20Gi }
          readinessProbe:
            exec: { command: [tiffin, stats] }
            timeoutSeconds: 6
          volumeMounts:
            - { name: socket, mountPath: /run/tiffin }
            - { name: disk, mountPath: /var/cache/tiffin }
            - { name: settings, mountPath: /etc/tiffin, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/tiffin, type: DirectoryOrCreate }
        - name: disk
          hostPath: { path: /var/cache/tiffin, type: DirectoryOrCreate }
        - name: settings
          projected:
            sources: [{ configMap: { name: tiffin } }, { secret: { name: tiffin } }]
