"""Tests clients that reach a node over TCP or UCX, and the checks that protect a node's port."""

import contextlib
import os
import random
import socket
import struct
import subprocess

import pytest
import torch

import blocks
import tiffin
from clusters import Cluster, Etcd
from gpus import noise, view_on_gpu
from networks import TOKEN, Relay, listening, listening_addresses, refusal, write_token
from processes import PROGRAM, Node, eventually, python_process, run_python
from services import make_certificate
from stamped import content

MIB = 1 << 20


@pytest.fixture
def token_file(folder):
    return write_token(folder)


def exercise(writer, reader):
    keys = [f"key-{number}" for number in range(300)]
    values = [content(number) for number in range(299)] + [random.Random(0).randbytes(9 * MIB)]
    assert all(writer.put_many(keys, values))
    buffers = [bytearray(len(value)) for value in values]
    assert reader.get_many_into(keys, buffers) == [len(value) for value in values]
    assert buffers == values

    tensor = torch.arange(512 * 512, dtype=torch.int32).reshape(512, 512)
    for view in (lambda whole: whole.T, lambda whole: whole[::2, 100:]):
        target = view(torch.zeros_like(tensor))
        writer.put("tensor", view(tensor), overwrite=True)
        reader.get_into("tensor", target)
        assert torch.equal(target, view(tensor))

    # Through the staging ring: a value that takes three of its buffers, between small ones.
    sent = [noise(size) for size in (5, 9 * MIB + 1, 70_000)]
    names, arrived = ["g0", "g1", "g2"], [torch.zeros_like(each) for each in sent]
    assert all(writer.put_many(names, map(view_on_gpu, sent)))
    assert reader.get_many_into(names, map(view_on_gpu, arrived)) == [*map(len, sent)]
    assert all(map(torch.equal, sent, arrived))
    assert all(reader.remove_many(names))

    with writer.reserve("built", 4) as reservation:
        reservation.data[:] = b"here"
        assert reservation.commit()
    with reader.lease(["built"]), pytest.raises(tiffin.Leased):
        writer.remove("built")
    assert reader.get("built", offset=1) == b"ere"
    blocks.save(writer, 1)
    assert blocks.load(reader, 1) == 8
    assert all(reader.remove_many(keys))


def test_a_client_needs_no_local_node(folder):
    with listening(folder, "--disk", folder / "disk", "--disk-size", "256MiB") as node:
        remote = tiffin.connect(node.url, timeout=30, streams=3)
        exercise(remote, remote)
        keys = [f"large-{number}" for number in range(100)]
        values = [bytes([number]) * MIB for number in range(100)]
        assert all(remote.put_many(keys, values))
        assert remote.get_many(keys) == values  # More than the memory holds.
        assert [info.health for info in remote.nodes()] == ["alone"]


@pytest.mark.parametrize("tls", [(), ("--tls",)], ids=["plain", "tls"])
def test_a_cluster_with_a_token_serves_local_and_remote_clients(cluster, token_file, tls):
    a, _ = cluster.start(2, "--token-file", token_file, *tls)
    remote = tiffin.connect(f"tcp://{cluster.nodes[1].listen}", timeout=30, token=TOKEN)
    exercise(remote, a)
    exercise(a.namespace("back"), remote.namespace("back"))


def test_a_killed_remote_client_leaves_nothing_held(folder):
    script = """
        store = tiffin.connect(sys.argv[1])
        store.put("key", b"v")
        held = store.lease(["key"], 3000), store.reserve("open", 1024)
        print("held", flush=True)
        input()
    """
    with listening(folder) as node:

        def usage():
            return [node.local.stats()[name] for name in ("leases", "reserved_bytes", "clients")]

        with python_process(script, node.url):
            assert usage() == [1, 1024, 2]
        assert eventually(lambda: usage() == [0, 0, 1])


@pytest.mark.root
def test_listeners_are_local_unless_exposed_and_authenticated(node, cluster, token_file):
    assert listening_addresses(node.process.pid) == set()
    with Node(cluster.folder / "member", "--memory", "1MiB", "--etcd", cluster.etcd.url) as member:
        assert listening_addresses(member.process.pid) == {"0100007F"}
    assert "give --token-file, or --insecure" in refusal(cluster.folder, "--listen", "0.0.0.0:0")
    for guard in (["--insecure"], ["--token-file", token_file]):
        flags = ("--memory", "1MiB", "--listen", "0.0.0.0:0", *guard)
        with Node(cluster.folder / "open", *flags, prefix=("unshare", "--net")) as opened:
            assert listening_addresses(opened.process.pid) == {"00000000"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "7420"], "is not HOST:PORT"),
        (["--listen", "127.0.0.1:70000"], "is not HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--tls", "--plaintext"], "give one of the two"),
        (["--listen", "127.0.0.1:0", "--transport", "ucx"], "add --plaintext"),
        (["--listen", "127.0.0.1:0", "--token-file", "/absent"], "cannot read the token file"),
        (["--listen", "127.0.0.1:0", "--token-file", "/dev/null"], "must hold one line"),
        (["--etcd", "ftp://127.0.0.1"], "an etcd URL is not valid"),
        (["--etcd", "127.0.0.1:1", "--liveness", "1"], "give 2 to 600"),
        (["--etcd", "127.0.0.1:1", "--cluster", "a/b"], "cannot name a cluster"),
    ],
)
def test_a_bad_flag_names_its_remedy(folder, flags, message):
    assert message in refusal(folder, *flags)


def test_no_token_or_a_wrong_one_is_refused_and_changes_nothing(folder, token_file):
    with listening(folder, "--token-file", token_file) as node:
        for token, message in ((None, "wants a token"), (TOKEN[:-1], "the token is wrong")):
            with pytest.raises(tiffin.Unavailable, match=message):
                tiffin.connect(node.url, token=token)
        assert node.local.stats()["clients"] == 1
        command = [PROGRAM, "put", "--address", node.url, "--token-file", token_file, "key"]
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            token_file.write_bytes(f"\r\n {TOKEN}\r\n\r\n".encode(encoding))
            subprocess.run([*command, "--overwrite"], input=encoding.encode(), check=True)
            assert node.local.get("key") == encoding.encode()


def test_a_node_with_another_token_cannot_join(cluster, token_file):
    a = cluster.add("--token-file", token_file)
    token_file.write_text("another")
    assert "token" in refusal(
        cluster.folder, "--etcd", cluster.etcd.url, "--token-file", token_file
    )
    assert a.put("key", b"v", timeout=1)
    assert len(a.nodes()) == 1


def test_a_byte_corrupted_in_transit_is_never_stored_or_returned(folder):
    with listening(folder, "--plaintext") as node, contextlib.closing(Relay(node.port)) as relay:
        remote = tiffin.connect(relay.url, timeout=0.5, plaintext=True)
        node.local.put("stored", b"a fragile value")
        relay.corrupt_pattern = b"fragile"
        with pytest.raises(tiffin.Unavailable, match="corrupt"):
            remote.get("stored")
        with pytest.raises(tiffin.Unavailable, match="corrupt"):
            remote.put("sent", b"a fragile value")
        on_gpu = noise(15)
        with pytest.raises(tiffin.Unavailable, match="corrupt"):
            remote.get_into("stored", view_on_gpu(on_gpu))
        node.local.get_into("stored", view_on_gpu(on_gpu))
        with pytest.raises(tiffin.Unavailable, match="corrupt"):
            remote.put("sent", view_on_gpu(on_gpu))
        assert node.local.get("sent") is None
        relay.corrupt_pattern = None
        assert remote.get("stored") == b"a fragile value"


def test_a_malformed_or_oversized_frame_closes_that_connection_only(folder):
    with listening(folder) as node:
        remote = tiffin.connect(node.url)
        remote.put("key", b"v")
        for opening in (
            b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
            struct.pack("<IIQ", 2, 128, 0) + b"??",
        ):
            with socket.create_connection(("127.0.0.1", node.port), timeout=30) as connection:
                connection.sendall(opening)
                with contextlib.suppress(ConnectionResetError):
                    while connection.recv(4096):
                        pass
        assert remote.get("key") == b"v"


def test_etcd_is_reached_over_tls_with_a_client_certificate(folder):
    certificate, key = make_certificate(folder, "etcd")
    served = (f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}")
    with Cluster(folder, Etcd(folder, *served, "--client-cert-auth", scheme="https")) as cluster:
        a, b = cluster.start(
            2, "--etcd-ca", certificate, "--etcd-cert", certificate, "--etcd-key", key
        )
        assert a.put("key", b"v")
        assert b.get("key") == b"v"
        assert "certificate" in refusal(folder, "--etcd", cluster.etcd.url)


@pytest.mark.parametrize("transports", ["tcp", "posix,sysv,cma"])
def test_values_are_transferred_by_ucx(cluster, transports):
    environment = {**os.environ, "UCX_TLS": transports}
    cluster.start(2, "--transport", "ucx", "--plaintext", env=environment)
    relay = Relay(int(cluster.nodes[1].listen.rpartition(":")[2]))
    script = """
        from python.protocol.test_network import exercise
        local = tiffin.connect(sys.argv[1], 30)
        remote = tiffin.connect(sys.argv[2], 30, plaintext=True)
        exercise(remote, local)
        exercise(remote.namespace("again"), remote.namespace("again"))
        assert local.put("copied", bytes(range(256)) * 30000, replicas=2)
        assert remote.get("copied") == bytes(range(256)) * 30000
    """
    with contextlib.closing(relay):
        run_python(script, cluster.nodes[0].address, relay.url, UCX_TLS=transports)
    assert 0 < len(relay.seen) < MIB  # The values, about 60 MB, bypassed the TCP connection.
    assert all(cluster.counts("ucx_links"))


def test_without_ucx_libraries_all_goes_over_tcp(cluster, monkeypatch):
    linked = subprocess.run(
        ["ldd", PROGRAM, tiffin._native.__file__], capture_output=True, text=True
    )
    assert "libc." in linked.stdout
    assert not any(name in linked.stdout for name in ("libuc", "verbs", "rdma", "cuda"))

    cluster.add("--transport", "ucx", "--plaintext")
    monkeypatch.setenv("TIFFIN_UCX_LIBRARY", "/absent/libucp.so")
    assert "cannot load UCX" in refusal(
        cluster.folder, "--listen", "127.0.0.1:0", "--transport", "ucx", "--plaintext"
    )
    cluster.add()
    script = """
        assert tiffin.connect(sys.argv[1]).put("key", b"v", replicas=2)
        print(tiffin.connect(sys.argv[2], plaintext=True).get("key"))
    """
    assert (
        run_python(script, cluster.nodes[1].address, f"tcp://{cluster.nodes[0].listen}") == "b'v'"
    )
    assert cluster.counts("ucx_links") == [0, 0]
    assert cluster.counts("ucx_fallbacks", 0)[0] >= 2
