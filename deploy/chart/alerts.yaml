# Prometheus alert rules for nodes that are scraped as the job named tiffin. Without Kubernetes, list
# this file under `rule_files`.
groups:
  - name: tiffin
    rules:
      - alert: TiffinNoNodes
        expr: absent(up{job="tiffin"} == 1)
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: No node answers, so engines may be running without the cache.
          description: Check that the nodes are running, and that Prometheus can reach their metrics port.

      - alert: TiffinNodeDown
        expr: up{job="tiffin"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: Read the node's log. A starting node answers only after it has scanned its drives.

      - alert: TiffinNodeRestarting
        expr: resets(tiffin_uptime_seconds{job="tiffin"}[1h]) >= 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in an hour."
          description: Read the log of its previous run, and check whether it ran out of memory.

      - alert: TiffinNodeUnhealthy
        expr: tiffin_healthy{job="tiffin"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is joining, fenced, draining or without etcd."
          description: Run `tiffin cluster` to see which, and `tiffin doctor` to check etcd.

      - alert: TiffinMembersDisagree
        expr: >-
          tiffin_cluster_nodes{job="tiffin"}
          < on (job) group_left max by (job) (tiffin_cluster_nodes{job="tiffin"})
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} sees fewer members than other nodes do."
          description: Check that all nodes reach the same etcd, and have the same cluster name.

      - alert: TiffinHiddenHardPins
        expr: tiffin_hidden_objects{job="tiffin"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not serve {{ $value }} hard pins that may be out of date."
          description: Run `tiffin hidden list` on that node, and restore or discard them.

      - alert: TiffinDriveFailed
        expr: tiffin_info{job="tiffin",disk_io=~".*failed.*"}
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has stopped using a drive."
          description: Read the node's log and the kernel's. Hard pins on that drive are at risk.

      - alert: TiffinDiskErrors
        expr: increase(tiffin_disk_errors_total{job="tiffin"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has found corrupt values or had I/O errors."
          description: Read the node's log, and check the drive's health.

      - alert: TiffinDiskSlow
        expr: tiffin_disk_slow{job="tiffin"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The drives of {{ $labels.instance }} cannot keep up, so values are evicted unwritten."
          description: Look for other load on the drives, or add one.

      # The wait is longer than the window, so the errors of one restart do not fire these two.
      - alert: TiffinPeerErrors
        expr: rate(tiffin_peer_errors_total{job="tiffin"}[2m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Other nodes keep failing to answer {{ $labels.instance }}."
          description: Run `tiffin cluster` on that node, and check the network and the data port.

      - alert: TiffinCallsFailing
        expr: >-
          sum without (operation, status)
          (rate(tiffin_calls_total{job="tiffin",status=~"timeout|unavailable|store_full"}[2m]))
          > 0.05 * sum without (operation, status) (rate(tiffin_calls_total{job="tiffin"}[2m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of the calls to {{ $labels.instance }} fail."
          description: The label `status` of tiffin_calls_total says how.

      - alert: TiffinQuotaFull
        expr: rate(tiffin_quota_refusals_total{job="tiffin"}[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses puts, because pins or leases fill a quota."
          description: Run `tiffin namespaces` on that node. Release pins, or raise the quota.

      - alert: TiffinObjectStoreDown
        expr: tiffin_object_store_available{job="tiffin"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use its bucket."
          description: Run `tiffin doctor` with the node's settings.

      - alert: TiffinUcxFallback
        expr: increase(tiffin_ucx_fallbacks_total{job="tiffin"}[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "Connections of {{ $labels.instance }} use TCP instead of UCX."
          description: The node's log has the reason.
