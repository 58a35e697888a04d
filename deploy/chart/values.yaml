# docs/operations/kubernetes.md explains these values. A "node" is a Tiffin server, and a "host" is
# a Kubernetes node. Sizes are whole numbers of Mi, Gi or Ti.

image:
  # Required. Where you pushed the image that the Dockerfile builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The shared memory for values.
memory: 16Gi
# For the index and the cluster's records. The pod's request and limit are the sum of both sizes.
memoryOverhead: 4Gi
# A request only, since a throttled node would stall its engines.
cpu: 2

disk:
  # Folders on the host, one for each drive. With [], the nodes have no disk tier.
  paths: [/var/lib/tiffin/disk]
  # For each folder.
  size: 100Gi

# The host's folder for tiffin.sock. Whoever can mount it can read and change all data.
socketFolder: /run/tiffin
# The host's folder for the list of drives, with which a node detects one that is not mounted.
stateFolder: /var/lib/tiffin

# The host's port for other nodes and for tenants' engines. It requires a token, and uses TLS.
port: 7420
# The cluster's name in etcd. A node refuses disks that were used under another name.
cluster: default

# A Secret with the cluster's token in the key `token`. If this is empty, the installation creates
# one, which no upgrade, rollback or uninstallation changes.
tokenSecret: ""
# A Secret with the tenants' tokens and quotas in the key `tenants.toml`.
tenantsSecret: ""
# Quotas by namespace for the whole cluster, such as {chat: 32Gi}. A change restarts no node.
quotas: {}
# Further keys of the config file, such as {disk-compression: true}: docs/reference/settings.md.
settings: {}

etcd:
  # Three or five members survive the loss of a host. The number is fixed at the installation.
  replicas: 3
  # The default is Tiffin's image. Another one needs `etcd` and `etcdctl` on its PATH.
  image: ""
  storageClass: ""
  storage: 4Gi
  # Secrets with the keys ca.crt, tls.crt and tls.key, for the members and for the nodes. If both
  # are empty, the installation creates them.
  serverSecret: ""
  clientSecret: ""
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []

externalEtcd:
  # With URLs here, the chart runs no etcd of its own.
  endpoints: []
  # A Secret with the key `ca.crt`. The default is the system's CAs.
  caSecret: ""
  # A Secret with the keys tls.crt and tls.key, for an etcd that requires a client certificate.
  clientSecret: ""
  # The login. The Secret has the key `password`.
  user: ""
  passwordSecret: ""
  # Allows http:// endpoints.
  plaintext: false

metrics:
  # The host's port for /metrics and the probes. It is read-only.
  port: 7422
  # Opens the port beyond loopback. It has no token and no TLS, and shows the namespaces' names.
  expose: false
  # These two need the Prometheus Operator. The labels are those that your Prometheus selects.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}

# The HTTP API and the web page, over HTTPS. Their token can read and delete documents.
http:
  enabled: false
  port: 7421
  # A Secret with the key `token`, which must differ from the cluster's token.
  tokenSecret: ""
  # A Secret with the keys tls.crt and tls.key.
  tlsSecret: ""

# RollingUpdate restarts one node at a time. With OnDelete, you delete each pod yourself.
updateStrategy: RollingUpdate
# Time to restore replicas before the next node restarts.
minReadySeconds: 30
# How long a starting node may take to scan its drives.
startupSeconds: 1800
# A stopping node flushes, and moves its hard pins to other nodes. Each step may take 60 s.
terminationGracePeriodSeconds: 150

# The last pod to be evicted from a host, since it may hold hard pins.
priorityClassName: system-node-critical
nodeSelector: {}
affinity: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  - { key: amd.com/gpu, operator: Exists, effect: NoSchedule }
podAnnotations: {}
# An existing account, for an object store that admits pods by their identity.
serviceAccountName: ""
# Further variables of the node, such as an object store's credentials.
env: []

# A vLLM Deployment that uses the node on its host. Copy it as a start for your own.
exampleEngine:
  enabled: false
  # An image with vLLM and the same release of Tiffin.
  image: ""
  model: ""
  replicas: 1
  # Further arguments of `vllm serve`.
  args: []
  env: []
  # With a tenant, the engine connects over TCP and does not get the socket.
  tenant: ""
  # A Secret with one of that tenant's tokens in the key `token`.
  tokenSecret: ""
  resources:
    limits: { nvidia.com/gpu: 1 }
