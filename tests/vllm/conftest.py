"""Fixtures for the connector's tests, which run in vLLM's own environment (`make test-vllm`)."""

import os
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import tiffin
from tiffin import kv

pytest.register_assert_rewrite("document_harness", "preemption", "harness", "stitching")

SHIM = Path(__file__).parent / "cpu_shim"
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "PYTHONDONTWRITEBYTECODE": ""}
_paths = []
# A folder with another version of vLLM, which runs on this environment's other packages.
if other := os.environ.get("TIFFIN_TEST_VLLM"):
    assert Path(other, "vllm").is_dir(), f"there is no vLLM in {other}"
    _paths.append(Path(other).resolve())
if os.environ.get("TIFFIN_TEST_GPU") != "1":
    os.environ |= dict(line.split("=") for line in (SHIM / "environment").read_text().split())
    _paths.append(SHIM)
else:
    # Triton's attention would round float32 to 10 bits, which changes some greedy tokens.
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, _paths))
sys.path[:0] = map(str, _paths)


def pytest_configure(config):
    config.addinivalue_line("markers", "every_version: also runs on the previous version of vLLM")


def saved_model(folders, model_type, **settings):
    from tiny_models import tiny  # Imported late, after the environment above is set.

    path = folders.mktemp(model_type)
    model = tiny(model_type, hidden_size=64, head_dim=32, max_position_embeddings=2048, **settings)
    model.save_pretrained(path)
    return model, str(path)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model, and its folder."""
    return saved_model(tmp_path_factory, "llama")


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """A tiny model with sliding-window and full-attention layers, and its folder."""
    kinds = ["sliding_attention", "full_attention"] * 2
    return saved_model(
        tmp_path_factory,
        "gemma3_text",
        num_hidden_layers=4,
        layer_types=kinds,
        sliding_window=64,
        tie_word_embeddings=False,
    )


@pytest.fixture
def make_harness(llama, node):
    from harness import Harness, full

    made = []

    def make(*groups, settings=None, model=llama[1], kind=Harness, **options):
        settings = {"address": node.address, **(settings or {})}
        made.append(kind(model, settings, list(groups) or [full()], **options))
        return made[-1]

    yield make
    for harness in made:
        harness.close()


@pytest.fixture
def store(node):
    with tiffin.connect(node.address, timeout=60) as connected:
        yield connected


@pytest.fixture
def block_calls():
    """Makes calls of a `kv.Cache` method block until the returned event is set."""
    gate = threading.Event()

    def held(name, only=lambda: True):
        real = getattr(kv.Cache, name)

        def waiting(*arguments, **options):
            assert not only() or gate.wait(60)
            return real(*arguments, **options)

        patches.append(mock.patch.object(kv.Cache, name, waiting))
        patches[-1].start()
        return gate

    patches = []
    yield held
    gate.set()
    for patch in patches:
        patch.stop()
