"""Runs a short soak test, and shows that its checks can fail."""

import pytest

import tiffin
from client import SHARED
from soak import Soak
from values import KEYS, new_stamp, value_parts


def test_a_round_of_all_faults_leaves_no_wrong_byte_and_no_leak(folder):
    with Soak(folder, seed=1, rate=50) as soak:
        while soak.faults.total() < sum(
            len(deployment.faults()) for deployment in soak.deployments
        ):
            soak.load(2, longest_fault=0.3)
        soak.checkpoint()
        assert soak.counters()["values_verified"] > 100


def corrupt_values(store):
    for key in range(KEYS):
        value = b"".join(value_parts(SHARED, key, new_stamp(), 100))
        store.namespace(SHARED).put(str(key), value[:-1] + bytes([value[-1] ^ 1]))


def resurrect_values(store):
    for key in range(KEYS):
        store.namespace("own-0").put(str(key), value_parts("own-0", key, 1, 100))


@pytest.mark.parametrize(
    ("fault", "message"), [(corrupt_values, "wrong bytes"), (resurrect_values, "came back")]
)
def test_it_notices_a_wrong_value_and_a_leak(folder, capfd, fault, message):
    with Soak(folder, deployments=["steady"]) as soak:
        (store,) = soak.deployments[0].stores
        with (
            store.reserve("key", 100),
            tiffin.connect(soak.deployments[0].nodes[0].address),
            pytest.raises(AssertionError, match=r"sockets is .* reserved_bytes is"),
        ):
            soak.checkpoint(timeout=0)
        fault(store)
        with pytest.raises(AssertionError, match=r"a client of .* failed"):
            soak.load(60, longest_fault=0)
    assert message in capfd.readouterr().err
