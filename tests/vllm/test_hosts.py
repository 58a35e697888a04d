"""Tests engines whose ranks span several hosts. Each host is simulated by a name and a node."""

import signal
from unittest import mock

import pytest

from clusters import Cluster
from harness import LATENT, Harness, Rank, full
from processes import Node
from tiffin import kv
from tiffin.vllm import _hosts

PROMPT = range(1, 134)


class TwoHosts(Harness):
    """The scheduler and the first rank use `address`, and the second rank `other_address`."""

    def __init__(self, *arguments, other_address, **options):
        self._other_address = other_address
        super().__init__(*arguments, tp=2, **options)

    def _configure(self, config):
        config.parallel_config.nnodes = 2

    def _make_rank(self, config, cache_config, worker_ranks, *arguments):
        if worker_ranks.tensor_rank == 0:
            return Rank(config, cache_config, worker_ranks, *arguments)
        settings = config.kv_transfer_config.kv_connector_extra_config
        with (
            mock.patch.dict(settings, address=self._other_address),
            mock.patch.object(_hosts, "this_host", return_value="far"),
        ):
            rank = Rank(config, cache_config, worker_ranks, *arguments)
            rank.connector.get_handshake_metadata()
        return rank


@pytest.fixture
def error():
    with mock.patch("tiffin.vllm._connector.log") as log:
        yield log.error


def test_ranks_may_use_different_nodes_of_one_cluster(make_harness, folder, error):
    (folder / "token").write_text("a token")
    with Cluster(folder) as cluster:
        cluster.start(2, "--token-file", folder / "token")
        near, far = cluster.nodes
        settings = {"address": near.address, "token_file": str(folder / "token")}
        # Each rank saves half of a latent, and reads the other half over the network.
        cases = [(full(), far.address), (full(a=LATENT), far.address)]
        for number, (group, address) in enumerate([*cases, (full(), f"tcp://{near.listen}")]):
            harness = make_harness(group, kind=TwoHosts, settings=settings, other_address=address)
            assert [harness.serve([number, *PROMPT]) for _ in range(2)] == [0, 128]
    assert not error.called


def test_a_latent_from_another_engine_crosses_the_network_once(make_harness, folder):
    with Cluster(folder) as cluster:
        writer, reader = cluster.start(2, "--liveness", 60)
        saver, loader = (
            make_harness(full(a=LATENT), tp=8, settings={"address": node.address})
            for node in cluster.nodes
        )
        assert [saver.serve(PROMPT), loader.serve(PROMPT)] == [0, 128]
        assert writer.stats()["sent_bytes"] == 128 * 576 * 2
        assert reader.stats()["borrowed_blocks"] == 8


def test_ranks_read_from_the_nodes_in_their_plan(make_harness, folder):
    with Cluster(folder) as cluster:
        writer, _ = cluster.start(2, "--liveness", 60)
        saver, loader = (
            make_harness(tp=2, settings={"address": node.address, "timeout": 10})
            for node in cluster.nodes
        )
        saver.serve(PROMPT)
        load_plan = kv.Cache.load_plan

        def load_without_the_node(*arguments, **options):
            cluster.nodes[1].process.send_signal(signal.SIGSTOP)
            return load_plan(*arguments, **options)

        # A rank that asked its node for the locations would time out.
        with mock.patch.object(kv.Cache, "load_plan", load_without_the_node):
            assert loader.serve(PROMPT) == 128
        cluster.nodes[1].resume()
        assert writer.stats()["sent_bytes"] == 128 * 2 * 64


@pytest.mark.every_version
def test_nodes_that_share_nothing_are_refused_at_the_start(make_harness, folder, store, error):
    with Node(folder / "far", "--memory", "16MiB") as far:
        harness = make_harness(kind=TwoHosts, other_address=far.address)
        assert "the ranks on far use another store" in str(error.call_args)
        assert [harness.serve(PROMPT), harness.serve(PROMPT), store.stats()["objects"]] == [0, 0, 0]


def test_a_node_that_is_absent_at_the_start_is_used_later(make_harness, node, error):
    node.kill()
    with mock.patch.object(_hosts, "log") as log:
        harness = make_harness(kind=TwoHosts, other_address=node.address)
    assert "not known whether" in str(log.warning.call_args)
    node.start()
    assert [harness.serve(PROMPT), harness.serve(PROMPT), error.called] == [0, 128, False]


def test_a_scheduler_with_only_its_own_ranks_handshake_is_refused(make_harness, store, error):
    class UnderTorchrun(Harness):
        def _configure(self, config):
            config.parallel_config.tensor_parallel_size = 2

    harness = make_harness(kind=UnderTorchrun)
    assert "sees only 1 of the engine's 2 ranks" in str(error.call_args)
    assert [harness.serve(PROMPT), harness.serve(PROMPT), store.stats()["puts"]] == [0, 0, 0]
