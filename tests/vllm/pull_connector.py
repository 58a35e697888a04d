"""A connector that behaves like NIXL's, for an engine that acts as its own prefill engine.

A prefill keeps its blocks and lists them in its response. The decoding request copies them.
"""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base


def beside_pull_connector(transfer, tiffin_first=True, policy="recompute"):
    """The configuration of a `MultiConnector` with Tiffin's connector and this one."""
    pull = {
        "kv_connector": "PullConnector",
        "kv_connector_module_path": __name__,
        "kv_role": "kv_both",
    }
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {
            "connectors": [transfer, pull] if tiffin_first else [pull, transfer]
        },
    }


class Agent(base.KVConnectorHandshakeMetadata):
    pass


@dataclass
class Pulls(base.KVConnectorMetadata):
    # Each item has the decoding and the prefill request's ids, and then their blocks.
    items: list = field(default_factory=list)


class PullConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._pulls = Pulls()
        self._results = base.KVConnectorTransferResults()

    def register_kv_caches(self, kv_caches):
        self._tensors = kv_caches

    def get_handshake_metadata(self):
        return Agent()

    def set_xfer_handshake_metadata(self, metadata):
        assert all(isinstance(agent, Agent) for agent in metadata.values())

    def start_load_kv(self, forward_context, **kwargs):
        for receiver, sender, local, remote in self._get_connector_metadata().items:
            for tensor in self._tensors.values() if local else ():
                tensor[local] = tensor[remote[: len(local)]]
            self._results.finished_sending.add(sender)
            if local:
                self._results.finished_recving.add(receiver)

    def get_transfer_results(self, finished_req_ids):
        results, self._results = self._results, base.KVConnectorTransferResults()
        return results

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *arguments, **options):
        pass

    def wait_for_save(self):
        pass

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return request.num_prompt_tokens - num_computed_tokens, True
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        params = request.kv_transfer_params or {}
        if params.get("do_remote_prefill"):
            # If another connector was chosen, the prefill's blocks are only released.
            local = blocks.get_block_ids()[0] if num_external_tokens else []
            self._pulls.items.append(
                (
                    request.request_id,
                    params["remote_request_id"],
                    local,
                    params["remote_block_ids"][0],
                )
            )
            params["do_remote_prefill"] = False

    def build_connector_meta(self, scheduler_output):
        pulls, self._pulls = self._pulls, Pulls()
        return pulls

    def request_finished_all_groups(self, request, block_ids):
        if not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return False, None
        return True, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": block_ids,
            "remote_engine_id": self._kv_transfer_config.engine_id,
            "remote_request_id": request.request_id,
        }
