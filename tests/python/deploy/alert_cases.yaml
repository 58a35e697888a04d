# For `promtool test rules`. Each case lists all the alerts that fire.
rule_files: [../../../deploy/chart/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one restart, and a caller's own mistakes
    interval: 1m
    input_series:
      - series: 'up{job="tiffin",instance="a"}'
        values: 1x5 0x2 1x30
      - series: 'up{job="tiffin",instance="b"}'
        values: 1x40
      - series: 'tiffin_uptime_seconds{job="tiffin",instance="a"}'
        values: 0+60x5 stale _x2 0+60x30
      - series: 'tiffin_healthy{job="tiffin",instance="a"}'
        values: 1x5 stale _x2 0 0 1x28
      - series: 'tiffin_cluster_nodes{job="tiffin",instance="a"}'
        values: 2x5 stale _x2 1 2x29
      - series: 'tiffin_cluster_nodes{job="tiffin",instance="b"}'
        values: 2x5 1x2 2x30
      - series: 'tiffin_peer_errors_total{job="tiffin",instance="b"}'
        values: 0x5 50+50x2 150x30
      - series: 'tiffin_calls_total{job="tiffin",instance="b",operation="load",status="ok"}'
        values: 0+100x40
      - series: 'tiffin_calls_total{job="tiffin",instance="b",operation="load",status="timeout"}'
        values: 0x5 50+50x2 150+1x30
      - series: 'tiffin_calls_total{job="tiffin",instance="b",operation="put",status="invalid_argument"}'
        values: 0+100x40
      - series: 'tiffin_info{job="tiffin",instance="b",disk_io="io_uring"}'
        values: 1x40
      - series: 'tiffin_hidden_objects{job="tiffin",instance="b"}'
        values: 0x40
      - series: 'tiffin_disk_errors_total{job="tiffin",instance="b"}'
        values: 0x40
      - series: 'tiffin_disk_slow{job="tiffin",instance="b"}'
        values: 0x40
      - series: 'tiffin_quota_refusals_total{job="tiffin",instance="b"}'
        values: 0x40
      - series: 'tiffin_ucx_fallbacks_total{job="tiffin",instance="b"}'
        values: 0x40
      - series: 'tiffin_object_store_available{job="tiffin",instance="b"}'
        values: 1x40
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[40m])
        eval_time: 38m
        exp_samples: []

  - name: all nodes are down
    interval: 1m
    input_series:
      - series: 'up{job="tiffin",instance="a"}'
        values: 0x20
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="TiffinNoNodes"}', value: 1 }
          - { labels: '{alertname="TiffinNodeDown",instance="a"}', value: 1 }

  - name: one node is down
    interval: 1m
    input_series:
      - series: 'up{job="tiffin",instance="a"}'
        values: 0x20
      - series: 'up{job="tiffin",instance="b"}'
        values: 1x20
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="TiffinNodeDown",instance="a"}', value: 1 }

  - name: each node has another fault
    interval: 1m
    input_series:
      - series: 'up{job="tiffin",instance="fine"}'
        values: 1x20
      - series: 'tiffin_cluster_nodes{job="tiffin",instance="fine"}'
        values: 3x20
      - series: 'tiffin_uptime_seconds{job="tiffin",instance="crashing"}'
        values: 60 5 65 5 65 5+60x15
      - series: 'tiffin_healthy{job="tiffin",instance="fenced"}'
        values: 0x20
      - series: 'tiffin_cluster_nodes{job="tiffin",instance="apart"}'
        values: 1x20
      - series: 'tiffin_hidden_objects{job="tiffin",instance="returned"}'
        values: 4x20
      - series: 'tiffin_info{job="tiffin",instance="broken",disk_io="io_uring, failed"}'
        values: 1x20
      - series: 'tiffin_disk_errors_total{job="tiffin",instance="corrupt"}'
        values: 0x10 1x10
      - series: 'tiffin_disk_slow{job="tiffin",instance="slow"}'
        values: 1x20
      - series: 'tiffin_peer_errors_total{job="tiffin",instance="cut"}'
        values: 0+5x20
      - series: 'tiffin_calls_total{job="tiffin",instance="stalled",operation="load",status="ok"}'
        values: 0+90x20
      - series: 'tiffin_calls_total{job="tiffin",instance="stalled",operation="load",status="timeout"}'
        values: 0+10x20
      - series: 'tiffin_quota_refusals_total{job="tiffin",instance="full"}'
        values: 0+1x20
      - series: 'tiffin_object_store_available{job="tiffin",instance="denied"}'
        values: 0x20
      - series: 'tiffin_ucx_fallbacks_total{job="tiffin",instance="tcp"}'
        values: 0x10 2x10
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="TiffinNodeRestarting",instance="crashing"}', value: 1 }
          - { labels: '{alertname="TiffinNodeUnhealthy",instance="fenced"}', value: 1 }
          - { labels: '{alertname="TiffinMembersDisagree",instance="apart"}', value: 1 }
          - { labels: '{alertname="TiffinHiddenHardPins",instance="returned"}', value: 1 }
          - { labels: '{alertname="TiffinDriveFailed",instance="broken"}', value: 1 }
          - { labels: '{alertname="TiffinDiskErrors",instance="corrupt"}', value: 1 }
          - { labels: '{alertname="TiffinDiskSlow",instance="slow"}', value: 1 }
          - { labels: '{alertname="TiffinPeerErrors",instance="cut"}', value: 1 }
          - { labels: '{alertname="TiffinCallsFailing",instance="stalled"}', value: 1 }
          - { labels: '{alertname="TiffinQuotaFull",instance="full"}', value: 1 }
          - { labels: '{alertname="TiffinObjectStoreDown",instance="denied"}', value: 1 }
          - { labels: '{alertname="TiffinUcxFallback",instance="tcp"}', value: 1 }
