"""Tests that one wheel works with vLLM's PyTorch, with the other tests' PyTorch, and with none."""

import json
import subprocess
import sys
import venv

import pytest

from processes import ROOT

ROUND_TRIP = """
import importlib.util, sys, tiffin
assert tiffin.__file__.startswith(sys.argv[1])
store = tiffin.open(memory="1MiB")
if importlib.util.find_spec("torch") is None:
    store.put("key", bytes(range(8)))
    print(None, list(store.get("key")))
else:
    import torch
    store.put("key", torch.arange(8, dtype=torch.uint8))
    store.get_into("key", back := torch.zeros(8, dtype=torch.uint8))
    print(torch.__version__, back.tolist())
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
def test_the_wheel_needs_no_torch_and_replaces_none(folder):
    pip = (ROOT / ".venv/bin/python", "-m", "pip", "--quiet")
    run(*pip, "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    # Install with dependencies, to show that there are none.
    report = run(*pip, "install", "--no-index", "--report", "-", "--target", folder / "site", wheel)
    assert [item["metadata"]["name"] for item in json.loads(report)["install"]] == ["tiffin"]

    venv.create(folder / "bare")
    versions = set()
    for python in (sys.executable, ROOT / ".venv/bin/python", folder / "bare/bin/python"):
        output = run(python, "-c", ROUND_TRIP, folder, env={"PYTHONPATH": str(folder / "site")})
        version, values = output.strip().split(" ", 1)
        assert values == str(list(range(8)))
        versions.add(version)
    assert len(versions) == 3
    assert "None" in versions
