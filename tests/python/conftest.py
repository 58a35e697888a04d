import pytest

import tiffin


@pytest.fixture
def store():
    with tiffin.open(memory="16MiB", timeout=60) as opened:
        yield opened
