import pytest

import tiffin
from clusters import Cluster


@pytest.fixture
def store():
    with tiffin.open(memory="16MiB", timeout=60) as opened:
        yield opened


@pytest.fixture
def cluster(folder):
    with Cluster(folder) as running:
        yield running
