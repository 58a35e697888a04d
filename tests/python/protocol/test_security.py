"""Tests authentication on the port and the socket, which nodes a client trusts, and encryption."""

import contextlib
import hmac
import os
import socket
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiffin
from networks import NEAR, TOKEN, Relay, in_own_network, listening, refusal, write_token
from processes import PROGRAM, Node

NOBODY = 65534


@pytest.fixture
def default_token(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    return folder / "state/tiffin/node.token"


def is_readable_in_transit(node, host="127.0.0.1", **options):
    with contextlib.closing(Relay(node.port, host)) as relay:
        with tiffin.connect(relay.url, 30, **options) as remote:
            remote.put("a recognizable key", b"a recognizable value", overwrite=True)
            assert remote.get("a recognizable key") == b"a recognizable value"
        assert TOKEN.encode() not in relay.seen
        return b"a recognizable" in relay.seen


def read_frame(connection):
    size, _, _ = struct.unpack("<IIQ", connection.recv(16, socket.MSG_WAITALL))
    return connection.recv(size, socket.MSG_WAITALL)


def send_frame(connection, kind, body):
    connection.sendall(struct.pack("<IIQ", len(body), kind, 0) + body)


def sign(key, purpose, text=b""):
    return hmac.digest(key, purpose + b"\n" + text, "sha256")


def error_from_plaintext_node(host, has_token, **options):
    """Returns a client's error for a listener that never encrypts, and checks that it stops."""

    def answer(listener):
        with listener.accept()[0] as connection:
            transcript = read_frame(connection)
            version = transcript[8:12]  # The client's own, which follows the magic number.
            challenge = version + struct.pack("<I???", 0, has_token, False, False)
            send_frame(connection, 129, challenge)
            if has_token:
                read_frame(connection)
                secret = sign(TOKEN.encode(), b"tiffin secret")
                proof = sign(secret, b"node", transcript + challenge)
                send_frame(connection, 130, struct.pack("<I", len(proof)) + proof + bytes(4))
            return connection.recv(4096)

    with socket.create_server((host, 0)) as listener, ThreadPoolExecutor() as threads:
        rest = threads.submit(answer, listener)
        with pytest.raises(tiffin.Unavailable) as raised:
            tiffin.connect(f"tcp://{host}:{listener.getsockname()[1]}", 30, **options)
        assert rest.result() == b""
    return str(raised.value)


def test_a_loopback_port_admits_only_its_user(folder, default_token, monkeypatch):
    with listening(folder, "--insecure") as node:
        assert stat.S_IMODE(default_token.stat().st_mode) == 0o600
        assert stat.S_IMODE(default_token.parent.stat().st_mode) == 0o700
        assert tiffin.connect(node.url).put("key", b"v")
        assert subprocess.check_output([PROGRAM, "get", "--address", node.url, "key"]) == b"v"

        monkeypatch.setenv("XDG_STATE_HOME", str(folder / "another"))
        with pytest.raises(tiffin.Unavailable, match=r"wants a token.*run as its user"):
            tiffin.connect(node.url, insecure=True)
        (folder / "another/tiffin").mkdir(parents=True)
        (folder / "another/tiffin/node.token").touch(0o600)
        (folder / "another/tiffin/node.token").write_text(TOKEN)
        with pytest.raises(tiffin.Unavailable, match="refuses this user's default token"):
            tiffin.connect(node.url)
        assert tiffin.connect(node.url, token=default_token.read_text()).get("key") == b"v"


@pytest.mark.root
def test_a_default_token_that_another_user_may_know_is_refused(folder, default_token):
    default_token.parent.mkdir(parents=True)
    default_token.write_text(TOKEN)
    default_token.chmod(0o640)
    assert "chmod 600" in refusal(folder, "--listen", "127.0.0.1:0")
    default_token.chmod(0o600)
    os.chown(default_token, NOBODY, NOBODY)
    assert "belongs to another user" in refusal(folder, "--listen", "127.0.0.1:0")


@pytest.mark.parametrize("options", [{}, {"plaintext": True}, {"token": TOKEN, "insecure": True}])
def test_a_client_refuses_a_listener_that_asks_for_no_token(options):
    assert "cannot prove who it is" in error_from_plaintext_node("127.0.0.1", False, **options)


def test_a_proxy_cannot_read_a_loopback_connection(folder):
    with listening(folder) as node:
        assert not is_readable_in_transit(node)


def check_encryption_beyond_loopback(folder):
    guarded = ("--token-file", write_token(folder))
    for flags in (guarded, (*guarded, "--insecure"), (*guarded, "--tls")):
        with listening(folder, *flags, host=NEAR) as node:
            assert not is_readable_in_transit(node, NEAR, token=TOKEN)
            assert not is_readable_in_transit(node, NEAR, token=TOKEN, plaintext=True)
    with listening(folder, *guarded, "--plaintext", host=NEAR) as node:
        assert not is_readable_in_transit(node, NEAR, token=TOKEN)
        assert is_readable_in_transit(node, NEAR, token=TOKEN, plaintext=True)
        with pytest.raises(tiffin.Unavailable, match="wants a token"):
            tiffin.connect(node.url, plaintext=True, insecure=True)
    assert "does not encrypt" in error_from_plaintext_node(NEAR, True, token=TOKEN)

    assert "give --token-file" in refusal(folder, "--listen", f"{NEAR}:0", "--plaintext")
    assert "give --token-file" in refusal(folder, "--listen", f"{NEAR}:0", "--tls", "--insecure")
    with listening(folder, "--insecure", host=NEAR) as node:
        with pytest.raises(tiffin.Unavailable, match="insecure=True"):
            tiffin.connect(node.url)
        assert is_readable_in_transit(node, NEAR, insecure=True)
        os.environ["TIFFIN_INSECURE"] = "1"
        assert is_readable_in_transit(node, NEAR)


@pytest.mark.root
def test_beyond_loopback_a_connection_is_encrypted_unless_both_ends_allow_plaintext(folder):
    in_own_network(check_encryption_beyond_loopback, folder)


@contextlib.contextmanager
def socket_of_another_user(path):
    """Yields the listener. The peer credentials are those of the caller of `listen`."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        os.chown(path, NOBODY, NOBODY)
        number = listener.fileno()
        script = f"import os, socket; os.setuid({NOBODY}); socket.socket(fileno={number}).listen()"
        subprocess.run([sys.executable, "-I", "-S", "-c", script], pass_fds=[number], check=True)
        yield listener


def receives_hello(listener, address, **options):
    with pytest.raises(tiffin.Error) as raised:
        tiffin.connect(address, 0.05, **options)
    with listener.accept()[0] as connection:
        got_hello = connection.recv(4096) != b""
    assert got_hello != ("another user (uid 65534)" in str(raised.value))
    return got_hello


@pytest.mark.parametrize(
    ("outer_mode", "owner", "mode", "is_trusted"),
    [
        (0o755, NOBODY, 0o755, True),  # As systemd makes /run/tiffin.
        (0o755, 0, 0o755, True),
        (0o1777, 0, 0o755, True),
        (0o755, 0, 0o1777, False),  # As /tmp.
        (0o755, NOBODY, 0o775, False),
        (0o1777, NOBODY, 0o755, False),  # Anyone could have made the folder.
        (0o777, 0, 0o755, False),  # Anyone could have replaced it.
    ],
)
@pytest.mark.root
def test_another_users_socket_is_trusted_only_where_nobody_else_could_put_it(
    folder, outer_mode, owner, mode, is_trusted
):
    inner = folder / "outer/inner"
    inner.mkdir(parents=True)
    inner.parent.chmod(outer_mode)
    inner.chmod(mode)
    os.chown(inner, owner, owner)
    (folder / "link").symlink_to("outer/../outer/inner")
    with socket_of_another_user(inner / "socket") as listener:
        assert receives_hello(listener, inner / "socket") == is_trusted
        assert receives_hello(listener, folder / "link/socket") == is_trusted
        assert receives_hello(listener, inner / "socket", insecure=True)


@pytest.mark.root
def test_another_users_symlink_in_a_shared_folder_is_not_followed_to_their_socket(folder):
    (folder / "theirs").mkdir(0o755)
    folder.chmod(0o1777)
    (folder / "link").symlink_to(folder / "theirs/socket")
    with socket_of_another_user(folder / "theirs/socket") as listener:
        assert receives_hello(listener, folder / "link")
        os.lchown(folder / "link", NOBODY, NOBODY)
        assert not receives_hello(listener, folder / "link")


@pytest.mark.root
def test_a_node_overwrites_nothing_at_its_socket_or_lock_path(folder):
    folder.chmod(0o1777)
    kept, lock = folder / "kept", folder / "refused.lock"
    kept.write_text("kept")
    for create in (lock.symlink_to, lock.hardlink_to, lambda _: os.mkfifo(lock)):
        create(kept)
        assert "refused.lock" in refusal(folder)
        lock.unlink()
    assert kept.read_text() == "kept"
    with socket_of_another_user(folder / "refused"):
        assert "another program listens" in refusal(folder)
    with Node(folder / "own", "--memory", "1MiB") as node:
        assert tiffin.connect(node.address).put("key", b"v")
