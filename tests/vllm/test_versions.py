"""Tests which versions of vLLM the connector accepts, and where it depends on their internals."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import vllm
from vllm.model_executor.models import config as model_configs

import tiffin.vllm


@pytest.mark.parametrize("version", ["0.34.0", "0.37.0rc1", "0.360.0", "1.35.0", "dev"])
def test_another_version_stops_the_start(make_harness, monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ValueError, match=f"works with vLLM 0.35 and 0.36, but vLLM {version} is"):
        make_harness()


def test_a_local_build_of_a_supported_version_is_accepted(make_harness, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.1.dev5+g1234abc.cu130")
    harness = make_harness()
    assert [harness.serve(range(1, 40)) for _ in range(2)] == [0, 32]


def test_the_worker_needs_no_vllm():
    script = """if True:
        import sys
        sys.modules["vllm"] = None
        from tiffin.vllm._worker import Worker
        try:
            from tiffin.vllm import TiffinConnector
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "pip install vllm" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_only_the_internals_import_more_than_the_connector_interface():
    imported = set()
    for file in Path(tiffin.vllm.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert {name for name in imported if name.split(".")[0] == "vllm"} == {
        "vllm.distributed.kv_transfer.kv_connector.v1.base",
        "vllm.distributed.kv_transfer.kv_connector.v1.metrics",
        "vllm.v1.metrics.cache_hit_source",
    }


def test_no_further_model_turns_off_vllms_prefix_cache():
    """vLLM does not report this to a connector, so the connector must reject each such model."""
    module = ast.parse(inspect.getsource(model_configs))
    assert {
        node.name
        for node in module.body
        if isinstance(node, ast.ClassDef) and "enable_prefix_caching = False" in ast.unparse(node)
    } == {
        "HrmTextForCausalLMConfig",  # Refused for its prefix-LM layers.
        "NemotronDecisionConfig",  # Refused because its config says that it is not causal.
        "Qwen3_5ForSlotDecisionConfig",  # Refused for recurrent state without prefix caching.
        "UnlimitedOCRForCausalLMConfig",  # Refused for its R-SWA blocks.
    }
