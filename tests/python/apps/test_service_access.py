"""Tests authentication and TLS on the HTTP port, and towards the engine."""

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
from services import OTHER_UID, Service, call_as_other_user, make_certificate, service_of
from tiffin.engine._peer import is_from_own_user


@contextlib.contextmanager
def serve_process(folder, *flags, stdout=subprocess.PIPE):
    command = [PROGRAM, "serve", "--socket", folder / "socket", "--memory", "8MiB", *flags]
    options = {"env": {**os.environ, "XDG_STATE_HOME": str(folder)}, "text": True}
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, **options) as node:
        try:
            yield node
        finally:
            node.kill()


@pytest.mark.root
def test_a_node_with_no_writable_home_has_a_token_for_one_run(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/proc/absent")
    with serve_process(folder, "--http", "127.0.0.1:0") as node:
        node.stdout.readline()
        port, token = re.search(r":(\d+)/#token=([0-9a-f]{64})$", node.stdout.readline()).groups()
        assert call_as_other_user(port, "/metrics") == 401
        assert call_as_other_user(port, "/metrics", f"Authorization: Bearer {token}") == 200


@pytest.mark.root
def test_the_first_start_makes_a_token_and_prints_it_in_the_address(folder):
    (folder / "cluster").write_text("cluster-secret")
    tokens = []
    for _ in range(2):
        with serve_process(
            folder, "--http", "127.0.0.1:0", "--token-file", folder / "cluster"
        ) as node:
            port = re.search(r"ready .* http://127\.0\.0\.1:(\d+) with", node.stdout.readline())[1]
            token = re.search(rf"http://127\.0\.0\.1:{port}/#token=(\w+)$", node.stdout.readline())[
                1
            ]
            tokens.append(token)
            for path in "/documents", "/metrics":
                assert call_as_other_user(port, path) == 401
                assert call_as_other_user(port, path, "Authorization: Bearer cluster-secret") == 401
                assert call_as_other_user(port, path, f"Authorization: Bearer {token}") == 200
            assert call_as_other_user(port, "/") == 200
            node.terminate()
            assert token not in node.stderr.read()
    file = folder / "tiffin/http.token"
    assert (tokens, file.stat().st_mode & 0o777) == ([file.read_text().strip()] * 2, 0o600)


def test_the_token_is_not_printed_to_a_file(folder):
    log = folder / "log"
    with log.open("w") as output, serve_process(folder, "--http", "127.0.0.1:0", stdout=output):
        assert eventually(lambda: "the page is at" in log.read_text())
    assert (folder / "tiffin/http.token").read_text().strip() not in log.read_text()


def test_the_own_user_needs_no_token_except_for_cross_site_or_proxied_requests(folder):
    with Service(folder) as service:

        def status(**headers):
            return service.call("GET", "/documents", None, headers).status

        own = f"localhost:{service.port}"
        assert status() == status(Host=own, Origin=f"http://{own}") == 200
        assert status(Origin="http://other.example") == 403
        assert status(Host="localhost.example", Origin="http://localhost.example") == 403
        assert status(Authorization="Bearer stale") == 401
        assert status(Forwarded="for=192.0.2.1") == status(**{"X-Forwarded-For": "a"}) == 401


@pytest.mark.root
def test_another_users_closed_socket_is_not_taken_for_roots(folder):
    def send_and_close(port, request=""):
        command = ["bash", "-c", f'printf %s "$0" > /dev/tcp/127.0.0.1/{port}', request]
        subprocess.run(command, user=OTHER_UID, cwd="/", check=True)

    with (
        FaultyEngine(free_port(), str(folder / "socket")) as engine,
        service_of(engine, folder) as service,
    ):
        kept = service.add("kept")
        service.pause()
        send_and_close(
            service.port, f"DELETE /documents/{kept['id']} HTTP/1.0\r\nHost: localhost\r\n\r\n"
        )
        service.resume()
        service.ask([kept])
        assert service.documents() == [kept]

    with socket.create_server(("127.0.0.1", 0)) as server:  # The same check in tiffin.engine.
        send_and_close(server.getsockname()[1])
        with socket.create_connection(server.getsockname()):
            for is_own in False, True:
                with server.accept()[0] as connection:
                    assert is_from_own_user(connection) == is_own


@pytest.mark.root
def test_the_operator_can_turn_the_token_off(folder):
    with Service(folder, "--http-no-token") as service:
        assert call_as_other_user(service.port, "/documents") == 200
        assert call_as_other_user(service.port, "/documents", "Origin: http://other.example") == 403


@pytest.mark.parametrize(
    ("flags", "status"),
    [("--http-plaintext", 401), ("--http-plaintext --http-no-token", 200), ("--insecure", 200)],
)
@pytest.mark.root
def test_beyond_loopback_even_the_own_user_needs_the_token(folder, flags, status):
    """Runs in a private network namespace, where nobody else can reach the port."""
    serve = f"{PROGRAM} serve --socket {folder}/socket --memory 8MiB --http 0.0.0.0:80 {flags}"
    call = "curl -qs --noproxy '*' -o /dev/null -w '%{http_code}' http://127.0.0.1/metrics"
    script = f"ip link set lo up; exec 3< <(exec {serve}); read -u 3; {call}; kill $!; wait $!"
    assert int(subprocess.check_output(["unshare", "--net", "bash", "-c", script])) == status


def test_an_explicit_token_applies_to_all_and_the_engine_has_its_own_key(folder):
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
        assert "--engine-key-file" in add("Bearer http-secret").error_message(502)


def test_a_certificate_is_renewed_without_a_restart(folder):
    old, new = make_certificate(folder, "old"), make_certificate(folder, "new")
    certificate, key = (shutil.copy(file, folder / f"served{file.suffix}") for file in old)

    def connect(ca_name):
        trust = ssl.create_default_context(cafile=ca_name)
        connection = http.client.HTTPSConnection("127.0.0.1", service.port, context=trust)
        return connections.enter_context(contextlib.closing(connection))

    def is_served(connection):
        connection.request("GET", "/health")
        return json.load(connection.getresponse())["status"] == "ok"

    flags = ("--http-cert", certificate, "--http-key", key)
    with (
        Service(folder, *flags, stderr=subprocess.PIPE) as service,
        contextlib.ExitStack() as connections,
    ):
        assert is_served(earlier := connect(old[0]))
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            service.call("GET", "/health")
        shutil.copy(new[0], certificate)
        assert is_served(connect(old[0]))  # The key does not match yet.
        assert is_served(connect(old[0]))
        shutil.copy(new[1], key)
        assert is_served(connect(new[0]))
        assert is_served(earlier)
        service.stop()
        assert service.process.communicate()[1].count("keeps its previous certificate") == 1


@pytest.mark.parametrize("ca_name", ["engine", "other", None])
def test_an_engine_is_verified_against_the_given_ca(folder, ca_name):
    make_certificate(folder, "other")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*make_certificate(folder, "engine"))
    with FaultyEngine(free_port(), str(folder / "socket"), tls) as engine:
        flags = ("--engine", f"https://127.0.0.1:{engine.server_port}")
        flags += ("--engine-ca", folder / f"{ca_name}.crt") if ca_name else ()
        with Service(folder, *flags) as service:
            if ca_name == "engine":
                assert service.add("text")["cached"]
            else:
                assert "--engine-ca" in service.upload(b"text").error_message(502)
