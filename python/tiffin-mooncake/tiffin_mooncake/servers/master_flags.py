"""Lists every flag of Mooncake's master. Each is honoured, is refused, or has no effect."""

from tiffin_mooncake.policy import DEFAULT_CLUSTER_ID, Policy
from tiffin_mooncake.servers.flags import Flag, ignored
from tiffin_mooncake.values import boolean, duration, integer, path, port, real

NO_SHARED_FILES = (
    "no copies are kept on a shared file system; use --enable_offload with the clients' "
    "enable_ssd_offload, and replica_num=2 to outlive a host"
)

_HONOURED = {
    "config_path": Flag(path, "", "A JSON or YAML file of these settings; a flag overrides it"),
    "port": Flag(port, 50051, "The port that clients connect to"),
    "rpc_port": Flag(port, 0, "Overrides --port, unless it is 0"),
    "rpc_address": Flag(str, "0.0.0.0", "The address to listen on for clients"),
    "rpc_interface": Flag(str, "", "A network interface, whose address replaces --rpc_address"),
    "metrics_port": Flag(port, 9003, "Serves /metrics, /get_all_segments and /health"),
    "metrics_host": Flag(str, "0.0.0.0", "The address of the metrics port"),
    "enable_http_metadata_server": Flag(boolean, False, "Opens the metadata port"),
    "http_metadata_server_port": Flag(port, 8080, "Serves /metadata and /health"),
    "http_metadata_server_host": Flag(str, "0.0.0.0", "The address of the metadata port"),
    "default_kv_lease_ttl": Flag(duration, Policy.lease_ms, "How long a lookup protects a key"),
    "default_kv_soft_pin_ttl": Flag(duration, Policy.soft_pin_ms, "A soft pin's default TTL"),
    "max_kv_soft_pin_ttl": Flag(duration, Policy.max_soft_pin_ms, "A soft pin's longest TTL"),
    "allow_evict_soft_pinned_objects": Flag(boolean, True, "Lets puts evict soft-pinned values"),
    "client_ttl": Flag(
        integer(1), Policy.liveness_seconds, "Seconds until an unresponsive client is removed"
    ),
    "enable_offload": Flag(boolean, False, "Lets clients put a disk behind their segments"),
    "enable_disk_eviction": Flag(boolean, True, "Lets a full disk evict values"),
    "enable_multi_tenants": Flag(boolean, False, "Gives each tenant_id keys of its own"),
    "enable_ha": Flag(boolean, False, "Keeps the membership and these settings in etcd"),
    "ha_backend_type": Flag(str, "etcd", "Only etcd is supported"),
    "ha_backend_connstring": Flag(str, "", "etcd's addresses, with semicolons between them"),
    "etcd_endpoints": Flag(str, "", "The same as --ha_backend_connstring"),
    "cluster_id": Flag(str, DEFAULT_CLUSTER_ID, "Separates clusters sharing an etcd or a host"),
    "tiffin_address": Flag(
        path, "", "A running Tiffin node to use: its socket, or tcp://HOST:PORT"
    ),
    "tiffin_open_metrics": Flag(boolean, False, "Lets anyone read the metrics port"),
    "tiffin_open_metadata": Flag(boolean, False, "Lets anyone read and write the metadata port"),
}

_REFUSED = {
    "root_fs_dir": Flag(str, rejection=NO_SHARED_FILES),
    "tenant_quota_connector_uri": Flag(
        str,
        rejection="segments have no quotas; remove it, or use --tiffin_address with nodes "
        "that have --quota mooncake/TENANT=SIZE",
    ),
    "strict_replica_allocation": Flag(
        boolean,
        rejection="a put makes as many replicas as it can; remove it, and count them with "
        "get_replica_desc",
    ),
}

# These tune parts of Mooncake that Tiffin replaces or does not need. Snapshots and the operation
# log save the index of keys in Mooncake's master; in Tiffin the nodes hold that index.
_WITHOUT_EFFECT = {
    **ignored(
        boolean,
        """enable_cxl enable_gc enable_kv_events enable_metadata_cleanup_on_timeout
        enable_metric_reporting enable_oplog enable_snapshot enable_snapshot_restore
        kv_events_emit_legacy_compat kv_events_emit_object_key offload_force_evict offload_on_evict
        promotion_on_hit rpc_enable_tcp_no_delay""",
    ),
    **ignored(
        integer(),
        """batch_oplog_retry_timeout_sec client_suspicion_ttl_sec cxl_size
        dynamic_replication_heat_window_seconds
        dynamic_replication_max_memory_replicas global_file_segment_size kv_events_block_size
        kv_events_dp_rank kv_events_queue_capacity max_retry_attempts max_threads
        max_total_finished_tasks max_total_pending_tasks max_total_processing_tasks
        nof_heartbeat_failures_threshold nof_heartbeat_interval_sec nof_heartbeat_probe_timeout_ms
        offloading_queue_limit oplog_batch_max_entries oplog_poll_interval_ms
        pending_task_timeout_sec processing_task_timeout_sec promotion_admission_threshold
        promotion_max_per_heartbeat promotion_queue_limit put_start_discard_timeout_sec
        put_start_release_timeout_sec quota_bytes rpc_conn_timeout_seconds rpc_thread_num
        snapshot_child_timeout_seconds snapshot_interval_seconds snapshot_retention_count""",
    ),
    **ignored(
        real,
        """dynamic_replication_admission_qps_threshold eviction_high_watermark_ratio eviction_ratio
        nof_eviction_high_watermark_ratio nof_eviction_ratio offload_cap_ratio
        tenant_eviction_high_watermark_ratio""",
    ),
    **ignored(
        str,
        """allocation_strategy cxl_path dynamic_replication_mode kv_events_additional_salt
        kv_events_backend_id kv_events_bind_endpoint kv_events_lora_name kv_events_model_name
        kv_events_tenant_id memory_allocator pod_name pod_namespace snapshot_backup_dir
        snapshot_catalog_backend_connstring snapshot_catalog_backend_type
        snapshot_catalog_store_connstring snapshot_catalog_store_type snapshot_object_store_type
        snapshot_payload_backend_type snapshot_payload_store_type tenant_quota_connector_type""",
    ),
}

FLAGS = {**_HONOURED, **_REFUSED, **_WITHOUT_EFFECT}
