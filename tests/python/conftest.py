import pytest

import tiffin
from clusters import Cluster, free_port
from faulty_engine import FaultyEngine
from services import service_of


@pytest.fixture
def store():
    with tiffin.open(memory="16MiB", timeout=60) as opened:
        yield opened


@pytest.fixture
def cluster(folder):
    with Cluster(folder) as running:
        yield running


@pytest.fixture
def engine(folder):
    with FaultyEngine(free_port(), str(folder / "socket")) as running:
        yield running


@pytest.fixture
def service(engine, folder):
    with service_of(engine, folder) as running:
        yield running
