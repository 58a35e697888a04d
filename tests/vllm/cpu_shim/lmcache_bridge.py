"""Adapts LMCache 0.5.7's connector to vLLM 0.35, for `bench_serving.py`.

That connector cannot read vLLM 0.35's KV cache groups. So it is given none, as by an older vLLM,
and treats all layers as one group. Its lookups and transfers are unchanged.
"""

import os
import sys
from unittest import mock

from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import CachedRequestData

# LMCache's environment comes last, so that vLLM keeps its own PyTorch.
sys.path.append(os.environ["PEERS_PACKAGES"])
# LMCache imports this function, but calls it only if it is given KV cache groups.
kv_cache_interface.get_kv_cache_spec_kind = None
# This vLLM lists a resumed request among the new ones.
CachedRequestData.resumed_req_ids = frozenset()

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector  # noqa: E402


class BridgedConnector(LMCacheMPConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        assert len(kv_cache_config.kv_cache_groups) == 1
        super().__init__(vllm_config, role, None)
        self._kv_cache_config = kv_cache_config

    def register_kv_caches(self, kv_caches):
        with mock.patch.object(self, "_kv_cache_config", None):
            super().register_kv_caches(kv_caches)
