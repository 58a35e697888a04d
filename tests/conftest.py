import tempfile
from pathlib import Path

import pytest

from processes import Node


@pytest.fixture
def folder():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="tiffin-test-") as path:
        yield Path(path)


@pytest.fixture
def node(folder):
    with Node(folder / "socket", "--memory", "64MiB") as running:
        yield running
