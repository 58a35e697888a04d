# A node on every host. Set the image, to one that has the tiffin command, and etcd's URL. Then:
#
#   kubectl create secret generic tiffin --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f daemonset.yaml
#
# An engine's pod mounts the host's /run/tiffin, runs as root or in group 0, and is given the
# address /run/tiffin/tiffin.sock.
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
          args:
            - --socket=/run/tiffin/tiffin.sock
            - --socket-mode=660
            - --memory=16GiB
            - --disk=/var/cache/tiffin
            - --disk-size=100GiB
            - --etcd=http://etcd:2379
            - --listen=$(HOST_IP):7420
            - --host-name=$(HOST_NAME)
            - --token-file=/etc/tiffin/token
          env:
            - name: HOST_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            - name: HOST_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          resources:
            # The index and the cluster's records come on top of --memory.
            requests: { cpu: "2", memory: 20Gi }
            limits: { memory: 20Gi }
          readinessProbe:
            exec: { command: [tiffin, stats, --socket=/run/tiffin/tiffin.sock] }
            timeoutSeconds: 6
          volumeMounts:
            - { name: socket, mountPath: /run/tiffin }
            - { name: disk, mountPath: /var/cache/tiffin }
            - { name: token, mountPath: /etc/tiffin, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/tiffin, type: DirectoryOrCreate }
        - name: disk
          hostPath: { path: /var/cache/tiffin, type: DirectoryOrCreate }
        - name: token
          secret: { secretName: tiffin }
