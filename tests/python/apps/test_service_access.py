"""Who gets into the HTTP port, and whom the service trusts."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess

import pytest

from clusters import free_port
from faulty_engine import FaultyEngine
from processes import PROGRAM, eventually
from services import STRANGER, Service, call_as_stranger, make_certificate, service_of
from tiffin.engine._peer import is_from_own_user


@contextlib.contextmanager
def printing(folder, *flags, stdout=subprocess.PIPE):
    command = [PROGRAM, "serve", "--socket", folder / "socket", "--memory", "8MiB", *flags]
    options = {"env": {**os.environ, "XDG_STATE_HOME": str(folder)}, "text": True}
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, **options) as node:
        try:
            yield node
        finally:
            node.kill()


def test_a_node_with_no_writable_home_has_a_token_for_one_run(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/proc/absent")
    with printing(folder, "--http", "127.0.0.1:0") as node:
        node.stdout.readline()
        port, token = re.search(r":(\d+)/#token=([0-9a-f]{64})$", node.stdout.readline()).groups()
        assert call_as_stranger(port, "/metrics") == 401
        assert call_as_stranger(port, "/metrics", f"Authorization: Bearer {token}") == 200


def test_the_first_start_makes_a_token_and_prints_it_in_the_address(folder):
    (folder / "cluster").write_text("cluster-secret")
    tokens = []
    for _ in range(2):
        with printing(folder, "--http", "127.0.0.1:0", "--token-file", folder / "cluster") as node:
            port = re.search(r"ready .* http://127\.0\.0\.1:(\d+) with", node.stdout.readline())[1]
            token = re.search(rf"http://127\.0\.0\.1:{port}/#token=(\w+)$", node.stdout.readline())[
                1
            ]
            tokens.append(token)
            for path in "/documents", "/metrics":
                assert call_as_stranger(port, path) == 401
                assert call_as_stranger(port, path, "Authorization: Bearer cluster-secret") == 401
                assert call_as_stranger(port, path, f"Authorization: Bearer {token}") == 200
            assert call_as_stranger(port, "/") == 200
            node.terminate()
            assert token not in node.stderr.read()
    file = folder / "tiffin/http.token"
    assert (tokens, file.stat().st_mode & 0o777) == ([file.read_text().strip()] * 2, 0o600)


def test_a_log_gets_no_token(folder):
    log = folder / "log"
    with log.open("w") as output, printing(folder, "--http", "127.0.0.1:0", stdout=output):
        assert eventually(lambda: "the page is at" in log.read_text())
    assert (folder / "tiffin/http.token").read_text().strip() not in log.read_text()


def test_the_own_user_needs_no_token_unless_it_calls_for_someone_else(folder):
    with Service(folder) as service:

        def status(**headers):
            return service.call("GET", "/documents", None, headers).status

        own = f"localhost:{service.port}"
        assert status() == status(Host=own, Origin=f"http://{own}") == 200
        assert status(Origin="http://other.example") == 403
        assert status(Host="localhost.example", Origin="http://localhost.example") == 403
        assert status(Authorization="Bearer stale") == 401
        assert status(Forwarded="for=192.0.2.1") == status(**{"X-Forwarded-For": "a"}) == 401


def test_a_stranger_who_has_hung_up_does_not_pass_for_root(folder):
    def hang_up(port, request=""):
        command = ["bash", "-c", f'printf %s "$0" > /dev/tcp/127.0.0.1/{port}', request]
        subprocess.run(command, user=STRANGER, cwd="/", check=True)

    with (
        FaultyEngine(free_port(), str(folder / "socket")) as engine,
        service_of(engine, folder) as service,
    ):
        kept = service.add("kept")
        service.pause()
        hang_up(service.port, f"DELETE /documents/{kept['id']} HTTP/1.0\r\nHost: localhost\r\n\r\n")
        service.resume()
        service.ask([kept])
        assert service.documents() == [kept]

    with socket.create_server(("127.0.0.1", 0)) as server:  # As the small engine sees it.
        hang_up(server.getsockname()[1])
        with socket.create_connection(server.getsockname()):
            for is_own in False, True:
                with server.accept()[0] as connection:
                    assert is_from_own_user(connection) == is_own


def test_the_operator_can_turn_the_token_off(folder):
    with Service(folder, "--http-no-token") as service:
        assert call_as_stranger(service.port, "/documents") == 200
        assert call_as_stranger(service.port, "/documents", "Origin: http://other.example") == 403


@pytest.mark.parametrize(
    ("flags", "status"),
    [("--http-plaintext", 401), ("--http-plaintext --http-no-token", 200), ("--insecure", 200)],
)
def test_beyond_loopback_even_the_own_user_needs_the_token(folder, flags, status):
    """In a network namespace of its own, where nobody else can reach the port."""
    serve = f"{PROGRAM} serve --socket {folder}/socket --memory 8MiB --http 0.0.0.0:80 {flags}"
    call = "curl -qs --noproxy '*' -o /dev/null -w '%{http_code}' http://127.0.0.1/metrics"
    script = f"ip link set lo up; exec 3< <(exec {serve}); read -u 3; {call}; kill $!; wait $!"
    assert int(subprocess.check_output(["unshare", "--net", "bash", "-c", script])) == status


def test_a_named_token_holds_for_all_and_the_engine_has_its_own(folder):
    for name in ("http", "key"):
        (folder / name).write_text(f"{name}-secret\r\n")
    files = ("--http-token-file", folder / "http", "--engine-key-file", folder / "key")

    def add(token):
        return service.call("POST", "/documents", {"text": "t"}, {"Authorization": token})

    with (
        FaultyEngine(free_port(), str(folder / "socket")) as engine,
        service_of(engine, folder, *files) as service,
    ):
        engine.key = "key-secret"
        for wrong in ("", "Bearer ", "Bearer http-secre", "Basic http-secret"):
            assert add(wrong).headers["WWW-Authenticate"] == "Bearer"
        assert service.call("GET", "/documents").status == 401
        assert service.call("GET", "/").status == 200
        assert add("Bearer http-secret").expect(201)["cached"]
        engine.key = "changed"
        assert "--engine-key-file" in add("Bearer http-secret").refusal(502)


def test_a_certificate_is_renewed_without_a_restart(folder):
    old, new = make_certificate(folder, "old"), make_certificate(folder, "new")
    certificate, key = (shutil.copy(file, folder / f"served{file.suffix}") for file in old)

    def connect(signer):
        trust = ssl.create_default_context(cafile=signer)
        link = http.client.HTTPSConnection("127.0.0.1", service.port, context=trust)
        return links.enter_context(contextlib.closing(link))

    def is_served(link):
        link.request("GET", "/health")
        return json.load(link.getresponse())["status"] == "ok"

    flags = ("--http-cert", certificate, "--http-key", key)
    with (
        Service(folder, *flags, stderr=subprocess.PIPE) as service,
        contextlib.ExitStack() as links,
    ):
        assert is_served(earlier := connect(old[0]))
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            service.call("GET", "/health")
        shutil.copy(new[0], certificate)
        assert is_served(connect(old[0]))  # The key does not fit yet.
        assert is_served(connect(old[0]))
        shutil.copy(new[1], key)
        assert is_served(connect(new[0]))
        assert is_served(earlier)
        service.stop()
        assert service.process.communicate()[1].count("keeps its previous certificate") == 1


@pytest.mark.parametrize("signer", ["engine", "other", None])
def test_an_engine_is_trusted_by_its_signer(folder, signer):
    make_certificate(folder, "other")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*make_certificate(folder, "engine"))
    with FaultyEngine(free_port(), str(folder / "socket"), tls) as engine:
        flags = ("--engine", f"https://127.0.0.1:{engine.server_port}")
        flags += ("--engine-ca", folder / f"{signer}.crt") if signer else ()
        with Service(folder, *flags) as service:
            if signer == "engine":
                assert service.add("text")["cached"]
            else:
                assert "--engine-ca" in service.upload(b"text").refusal(502)
