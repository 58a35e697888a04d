"""Tests the drop-in's access control. mooncake_hosts.py tests access from other hosts."""

import ssl
import stat

import pytest

import tiffin
from masters import Master, curl
from mooncake.store import MooncakeDistributedStore
from mooncake_clients import client, config, replica_addresses
from tiffin_mooncake.security import Security
from tiffin_mooncake.servers import web

NOBODY = 65534


def set_up(address):
    """Returns the code of `setup`. Giving a port makes it try only once."""
    return MooncakeDistributedStore().setup("localhost:12345", "", 0, 0, "tcp", "", address)


def test_a_copy_of_the_token_is_all_that_another_home_needs(folder, monkeypatch, capfd):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "first"))
    with Master() as master, client(master.address) as first:
        token = folder / "first/tiffin/mooncake.token"
        assert stat.S_IMODE(token.stat().st_mode) == 0o600
        assert first.put("key", b"1") == 0
        with pytest.raises(tiffin.Error, match="token"):
            tiffin.connect(f"tcp://{replica_addresses(first, 'key')[0]}")

        monkeypatch.setenv("XDG_STATE_HOME", str(folder / "second"))
        copy = folder / "second/tiffin/mooncake.token"
        assert set_up(master.address) == -600
        assert f"copy its token file over {str(copy)!r}" in capfd.readouterr().err
        copy.write_bytes(token.read_bytes())
        with client(master.address, 0) as second:
            assert second.get("key") == b"1"


def test_an_operator_can_supply_the_token_file(folder, monkeypatch):
    (folder / "token").write_bytes(b"\xef\xbb\xbfsixteen letters or more\r\n")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("TIFFIN_MOONCAKE_TOKEN_FILE", "~/token")
    with Master() as master, client(master.address) as first, client(master.address) as second:
        assert first.put("key", b"1", config(replica_num=2)) == 0
        assert len(replica_addresses(second, "key")) == 2
        monkeypatch.delenv("TIFFIN_MOONCAKE_TOKEN_FILE")
        assert set_up(master.address) == -600


def test_the_membership_is_served_only_to_callers_with_the_token(folder):
    (folder / "ours").write_bytes(Security.of_cluster().certificate)
    (folder / "other").write_bytes(Security(b"another token", "", False).certificate)
    with Master() as master:

        def status(scheme, *options):
            url = f"{scheme}://{master.address}/v3/kv/range"
            return curl(url, "--data", '{"key": ""}', *options)[0]

        assert [status("http"), status("https"), status("https", "-E", folder / "other")] == [0] * 3
        assert status("https", "-E", folder / "ours") == 200


def test_a_client_sends_nothing_to_a_master_without_the_token(monkeypatch):
    received = []
    certificate = Security(b"another token", "", False).certificate
    for pem in (certificate, b""):
        with web.Server("127.0.0.1", 0, "port", pem) as impostor:
            if pem:
                monkeypatch.setattr(impostor._tls, "verify_mode", ssl.CERT_NONE)

            impostor.start(
                {
                    ("POST", "/v3/kv/range"): lambda request: (
                        received.append(request) or web.as_json({})
                    )
                }
            )
            assert set_up(f"127.0.0.1:{impostor.port}") == -600
    assert received == []


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.root
def test_another_user_gets_no_metadata_and_no_names_unless_the_ports_are_open(is_open):
    flags = ["--tiffin_open_metadata", "--tiffin_open_metrics"] * is_open
    with Master(*flags) as master, client(master.address) as store:
        entry, metrics = f"{master.metadata_url}?key=a", f"http://127.0.0.1:{master.metrics_port}"
        assert curl(entry, "-XPUT", "--data", "1")[0] == 200
        calls = [(), ("-XPUT", "--data", "2"), ("-XDELETE",)]
        statuses = [curl(entry, *options, user=NOBODY)[0] for options in calls]
        assert statuses == [200 if is_open else 403] * 3
        names = f"{store.get_hostname() if is_open else 'hidden'}\n"
        assert curl(f"{metrics}/get_all_segments", user=NOBODY) == (200, names)
        assert curl(f"{metrics}/metrics", user=NOBODY)[0] == 200
