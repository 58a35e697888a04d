"""Tests a node against a real etcd that requires a login, is full, or is misconfigured."""

import contextlib
import json
import socket
import subprocess

import pytest

import tiffin
from clusters import Etcd, free_port
from processes import PROGRAM, Node, eventually
from services import make_certificate


@pytest.fixture
def start_etcd(folder):
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            etcd = Etcd(folder, "--bcrypt-cost=4", *flags, **options)
            stack.callback(etcd.kill)
            return etcd

        yield start


def add_users(etcd, *flags):
    for command in (
        "user add root:root-password",
        "user grant-role root root",
        "user add writer:password",
        "role add writer",
        "role grant-permission writer --prefix readwrite /tiffin/default/",
        "user grant-role writer writer",
        "user add reader:password",
        "role add reader",
        "role grant-permission reader --prefix read /tiffin/default/",
        "user grant-role reader reader",
        "auth enable",
    ):
        etcd.control(*flags, *command.split())


def login_flags(folder, user="writer", password="password"):
    (folder / password).write_text(password + "\n")
    return "--etcd-user", user, "--etcd-password-file", folder / password


def run(command, folder, *flags):
    arguments = [PROGRAM, command, "--socket", folder / "socket", "--memory", "8MiB", *flags]
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=60)


def start_error(folder, *flags):
    done = run("serve", folder, *flags)
    assert done.returncode != 0
    return done.stderr


def doctor_etcd_finding(folder, *flags):
    report = run("doctor", folder, "--json", *flags).stdout
    return next(
        json.dumps(each) for each in json.loads(report)["findings"] if each["check"] == "etcd"
    )


@contextlib.contextmanager
def member(folder, name, *flags):
    with (
        Node(folder / name, "--memory", "8MiB", *flags) as node,
        tiffin.connect(node.address, 30) as store,
    ):
        yield store


def test_a_cluster_runs_on_an_etcd_with_users_and_roles(folder, start_etcd):
    etcd = start_etcd()
    flags = ("--etcd", etcd.url, *login_flags(folder))
    # The first node starts before authentication is on, as when an operator turns it on later.
    with member(folder, "first", *flags) as first:
        add_users(etcd)
        with member(folder, "second", *flags) as second:
            assert eventually(lambda: len(first.nodes()) == 2)
            first.put("key", b"value")
            assert second.get("key") == b"value"
            # A change of password revokes every auth token of the user.
            change = ("--user=root:root-password", "user", "passwd", "--interactive=false")
            etcd.control(*change, "writer", stdin="password\n")
            with member(folder, "third", *flags):
                assert eventually(lambda: len(first.nodes()) == len(second.nodes()) == 3)


def test_a_refused_login_names_its_remedy(folder, start_etcd):
    etcd = start_etcd()
    add_users(etcd)
    url = ("--etcd", etcd.url)
    assert "so give --etcd-user and --etcd-password-file" in start_error(folder, *url)
    wrong = start_error(folder, *url, *login_flags(folder, password="mistyped"))
    assert "check --etcd-user" in wrong
    assert "mistyped" not in wrong
    assert "readwrite on the prefix" in start_error(
        folder, *url, *login_flags(folder), "--cluster", "other"
    )
    assert "readwrite on the prefix" in doctor_etcd_finding(
        folder, *url, *login_flags(folder, "reader")
    )
    assert "members of the cluster" in doctor_etcd_finding(folder, *url, *login_flags(folder))
    assert "together" in start_error(folder, *url, "--etcd-user", "writer")


@pytest.mark.root
def test_with_a_ca_file_the_systems_cas_are_not_trusted(folder, start_etcd):
    (folder / "system").mkdir()
    public = make_certificate(folder / "system", "public")
    subprocess.run(["openssl", "rehash", folder / "system"], check=True)
    etcd = start_etcd(f"--cert-file={public[0]}", f"--key-file={public[1]}", scheme="https")
    script = f'mount --bind {folder}/system /etc/ssl/certs; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", PROGRAM, "doctor", "--json"]
    command += ["--memory", "8MiB", "--etcd", etcd.url, "--etcd-ca"]

    def report(ca_file):
        return subprocess.run([*command, ca_file], capture_output=True, text=True).stdout

    assert "cannot reach etcd" not in report(public[0])
    assert "cannot reach etcd" in report(make_certificate(folder, "own")[0])


def test_a_client_certificate_works_with_a_login_unless_it_has_a_common_name(folder, start_etcd):
    plain = make_certificate(folder, "plain")
    named = make_certificate(folder, "named", "/CN=writer")
    (folder / "trusted").write_text(plain[0].read_text() + named[0].read_text())
    etcd = start_etcd(
        *(f"--cert-file={plain[0]}", f"--key-file={plain[1]}"),
        *("--client-cert-auth", f"--trusted-ca-file={folder / 'trusted'}"),
        scheme="https",
    )
    add_users(etcd, f"--cacert={plain[0]}", f"--cert={plain[0]}", f"--key={plain[1]}")

    def flags(pair):
        files = ("--etcd-ca", plain[0], "--etcd-cert", pair[0], "--etcd-key", pair[1])
        return "--etcd", etcd.url, *files, *login_flags(folder)

    assert "a certificate without a common name" in start_error(folder, *flags(named))
    with member(folder, "node", *flags(plain)) as store:
        assert store.put("key", b"value")


def test_the_doctor_finds_that_etcd_is_full(folder, start_etcd):
    etcd = start_etcd("--quota-backend-bytes=500000")
    assert "members of the cluster" in doctor_etcd_finding(folder, "--etcd", etcd.url)
    assert etcd.control("get", "--prefix", "") == ""
    with pytest.raises(subprocess.CalledProcessError):
        etcd.control("put", "filler", stdin="x" * 600_000)
    assert "etcdctl alarm disarm" in doctor_etcd_finding(folder, "--etcd", etcd.url)


def test_an_etcd_without_its_gateway_names_the_setting(folder, start_etcd):
    etcd = start_etcd("--enable-grpc-gateway=false")
    assert "enable-grpc-gateway: true" in start_error(folder, "--etcd", etcd.url)


def test_an_unresponsive_endpoint_does_not_fail_the_start(folder, start_etcd):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = f"http://127.0.0.1:{silent.getsockname()[1]},{start_etcd().url}"
        with member(folder, "node", "--etcd", urls) as store:
            assert store.put("key", b"value")


@pytest.mark.root
def test_plaintext_beyond_loopback_needs_the_flag(folder):
    # The node runs in its own network namespace, where nothing listens at the address.
    script = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
    command = ["unshare", "--net", "sh", "-c", script, "-", PROGRAM, "serve", "--memory", "8MiB"]
    command += ["--socket", folder / "socket", "--etcd", f"192.0.2.1:{free_port()}"]

    def error(*flags):
        return subprocess.run([*command, *flags], capture_output=True, text=True).stderr

    assert "use https://, or give --etcd-plaintext" in error()
    assert "cannot reach etcd" in error("--etcd-plaintext")
