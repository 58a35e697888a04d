"""A short soak, and proof that its checks can fail."""

import pytest

import tiffin
from client import SHARED
from soak import Soak
from values import KEYS, new_stamp, pieces


def test_a_round_of_all_faults_leaves_no_wrong_byte_and_no_leak(folder):
    with Soak(folder, seed=1, pace=50) as soak:
        while soak.faults.total() < sum(len(site.faults()) for site in soak.sites):
            soak.load(2, longest_fault=0.3)
        soak.checkpoint()
        assert soak.tallies()["values_verified"] > 100


def spoil_values(store):
    for key in range(KEYS):
        value = b"".join(pieces(SHARED, key, new_stamp(), 100))
        store.namespace(SHARED).put(str(key), value[:-1] + bytes([value[-1] ^ 1]))


def bring_back_values(store):
    for key in range(KEYS):
        store.namespace("own-0").put(str(key), pieces("own-0", key, 1, 100))


@pytest.mark.parametrize(
    ("harm", "complaint"), [(spoil_values, "wrong bytes"), (bring_back_values, "came back")]
)
def test_it_notices_a_wrong_value_and_a_leak(folder, capfd, harm, complaint):
    with Soak(folder, sites=["steady"]) as soak:
        (store,) = soak.sites[0].stores
        with (
            store.reserve("key", 100),
            tiffin.connect(soak.sites[0].nodes[0].address),
            pytest.raises(AssertionError, match=r"sockets is .* reserved_bytes is"),
        ):
            soak.checkpoint(patience=0)
        harm(store)
        with pytest.raises(AssertionError, match=r"a client of .* failed"):
            soak.load(60, longest_fault=0)
    assert complaint in capfd.readouterr().err
