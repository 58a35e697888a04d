import tempfile
from pathlib import Path

import pytest

from processes import Node


@pytest.fixture(scope="session", autouse=True)
def user_folders():
    """Keeps the tokens and records that nodes make out of the real home."""
    with (
        tempfile.TemporaryDirectory(prefix="tiffin-home-") as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("XDG_STATE_HOME", f"{home}/state")
        patch.setenv("XDG_DATA_HOME", f"{home}/data")
        yield


@pytest.fixture
def folder():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="tiffin-test-") as path:
        yield Path(path)


@pytest.fixture
def node(folder):
    with Node(folder / "socket", "--memory", "64MiB") as running:
        yield running
