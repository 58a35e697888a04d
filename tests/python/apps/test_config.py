"""Tests setting flags from a TOML file and from the environment."""

import os
import re
import stat
import subprocess

import pytest

import tiffin
from processes import PROGRAM, ROOT, Node

MIB = 1 << 20


def run(*arguments, env=None, expect=2):
    """Returns the command's output. If a node starts unexpectedly, the call times out."""
    command, env = [PROGRAM, *map(str, arguments)], {**os.environ, **(env or {})}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
    assert done.returncode == expect, done.stderr
    return done.stdout + done.stderr


def config(folder, text):
    (folder / "tiffin.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "tiffin.toml"


def stats_of(folder, *flags, env=None):
    with (
        Node(folder / "socket", *flags, env={**os.environ, **(env or {})}) as node,
        tiffin.connect(node.address) as store,
    ):
        return store.stats()


def serve_flags():
    return sorted(set(re.findall(r"^ +(--[a-z-]+)", run("serve", "--help", expect=0), re.M)))


def test_a_flag_overrides_a_variable_which_overrides_the_file(folder):
    file = config(folder, 'memory = "2MiB"\nmax_objects = 100')
    env = {"TIFFIN_CONFIG": str(file), "TIFFIN_MEMORY": "3MiB"}

    def chosen(*flags, **changes):
        stats = stats_of(folder, *flags, env=env | changes)
        return stats["memory_capacity_bytes"] // MIB, stats["max_objects"]

    assert chosen("--memory", "4MiB") == (4, 100)
    assert chosen() == (3, 100)
    assert chosen(TIFFIN_MEMORY="") == (2, 100)
    assert chosen("--config", file, TIFFIN_CONFIG="/absent") == (3, 100)
    assert chosen("--config", file, "--ignore-environment") == (2, 100)
    assert chosen("--ignore-environment", "--memory", "1MiB")[1] != 100


def test_lists_are_replaced_whole_and_paths_are_relative_to_the_file(folder):
    file = config(folder, 'memory = "2MiB"\ndisk = ["a", "b"]\ndisk-size = ["4MiB", 8_388_608]')
    assert stats_of(folder, "--config", file)["disk_capacity_bytes"] == 12 * MIB
    assert (folder / "a" / "tiffin.records").exists()
    env = {"TIFFIN_DISK": f"{folder}/c, {folder}/d,{folder}/e", "TIFFIN_DISK_SIZE": "2MiB"}
    assert stats_of(folder, "--config", file, env=env)["disk_capacity_bytes"] == 6 * MIB
    assert (folder / "d" / "tiffin.records").exists()


@pytest.mark.parametrize("mode", ["660", "0o660", '"660"'])
def test_a_file_with_a_bom_and_crlf_is_read(folder, mode):
    text = f'\ufeff# A node.\r\n\r\nsocket = "s"\r\nmemory = "1 MiB"\r\nsocket-mode = {mode}\r\n'
    command = [PROGRAM, "serve", "--config", config(folder, text)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            assert f"ready on {folder}/s with 1 MiB" in node.stdout.readline()
            assert stat.S_IMODE((folder / "s").stat().st_mode) == 0o660
        finally:
            node.kill()


def test_switches_and_flags_that_need_each_other_work_across_sources(folder):
    doctor = ("doctor", "--config", config(folder, 'tls = true\nmemory = "1MiB"'))
    assert "TLS, UCX and --advertise apply to the network" in run(*doctor, expect=1)
    assert "TLS" not in run(*doctor, env={"TIFFIN_TLS": "false"}, expect=0)
    assert "TLS" not in run(*doctor, "--tls=false", env={"TIFFIN_TLS": "1"}, expect=0)
    doctor = ("doctor", "--config", config(folder, 'documents = "d"\nmemory = "1MiB"'))
    assert "--documents requires --http" in run(*doctor)
    run(*doctor, env={"TIFFIN_HTTP": "127.0.0.1:0"}, expect=0)


@pytest.mark.parametrize(
    "text", ['[quota]\n"a.b" = "64KiB"', 'quota = { "a.b" = 65536 }', 'quota = ["a.b=64KiB"]']
)
def test_quotas_may_be_a_table(folder, text):
    with Node(folder / "socket", "--memory", "4MiB", "--config", config(folder, text)) as node:
        keys = [str(number) for number in range(16)]
        for name, most in (("a.b", 4), ("other", 16)):
            namespace = tiffin.connect(node.address).namespace(name)
            for key in keys:
                namespace.put(key, bytes(16 << 10))
            assert most - 1 <= sum(namespace.exists_many(keys)) <= most


BAD_FILES = {
    '\n\nmemroy = "1GiB"': ":3: 'memroy' is an unknown key; did you mean memory?",
    'disk_sizes = "1GiB"': "did you mean disk-size?",
    'colour = "red"': "'colour' is an unknown key; see --help",
    '"\\u001b[2J" = 1': "'\\x1b[2J' is an unknown key",
    'config = "other.toml"': "'config' is an unknown key",
    '[network]\nlisten = "127.0.0.1:0"': "the file has no sections",
    '[quotas]\na = "1GiB"': "did you mean quota?",
    '[quota]\na = "1GiB"\nmemory = "1GiB"': "'memory' on line 3 falls under this header",
    '[quota]\na.b = "1GiB"': "put a name that has dots in quotes",
    '[quota]\na = "lots"': "'lots' is not a size",
    '\nmemory = "4 gigs"': ":2: 'memory': '4 gigs' is not a size",
    "\nmemory = 4GiB": "tiffin.toml:2: ",
    "\n\n\u00e9quipe = 1": "tiffin.toml:3: ",
    "\n\n\n[=": "tiffin.toml:4: ",
    'memory = ["1GiB"]': "give one number, or text in quotes",
    "max-objects = 1\nmax_objects = 2": "is also given as 'max-objects'",
    "liveness = 2.5": "'2.5' is not valid; give a whole number",
    "numa-node = -1": "'-1' is not valid",
    "tls = 1": "give true or false",
    'transport = "udp"': "udp not in {tcp,ucx}",
    'token-file = ""': "it is empty",
    'disk = "~nobody-here/cache"': "names no home folder",
    'disk = "a\\u0000b"': "NUL",
    'memory = "1GiB"'.encode("utf-16"): "is not UTF-8",
    "#" * (MIB + 1): "is larger than 1 MiB",
}


@pytest.mark.parametrize(("text", "message"), BAD_FILES.items(), ids=BAD_FILES.values())
def test_a_bad_file_is_refused_with_its_line(folder, text, message):
    assert message in run("serve", "--socket", folder / "socket", "--config", config(folder, text))


def test_a_config_that_cannot_be_read_is_refused_but_stops_nothing_else(folder):
    assert "No such file" in run("serve", "--config", folder / "absent")
    assert "Is a directory" in run("serve", "--config", folder)
    env = {"TIFFIN_CONFIG": str(folder / "absent"), "TIFFIN_MEMROY": "1"}
    assert "--memory" in run("serve", "--help", env=env, expect=0)
    assert "tiffin serve" in run("stats", "--socket", folder / "socket", env=env, expect=1)


def test_misspelt_commands_and_flags_get_a_suggestion():
    assert "'sevre' is an unknown command; did you mean serve?" in run("sevre")
    assert "--sockt is an unknown flag; did you mean --socket?" in run("stats", "--sockt", "s")
    assert "did you mean --etcd-ca?" in run("serve", "--etcd_ca=file")
    assert "--colour is an unknown flag; see --help" in run("serve", "--colour")


def test_a_misspelt_variable_is_an_error_and_an_unrelated_one_is_not():
    doctor = ("doctor", "--memory", "1MiB")
    assert "TIFFIN_TSL is not a setting; did you mean TIFFIN_TLS?" in run(
        *doctor, env={"TIFFIN_TSL": "1"}
    )
    assert "TIFFIN_TLS: 'maybe' is not valid" in run(*doctor, env={"TIFFIN_TLS": "maybe"})
    message = run(*doctor, env={"TIFFIN_DISK_FOLDER": "/a"}, expect=0)
    assert "ignored: TIFFIN_DISK_FOLDER is not a setting; did you mean TIFFIN_DISK" in message

    sources = [*ROOT.glob("src/**/*.cc"), *ROOT.glob("python/**/*.py")]
    read = r'(?:getenv|environ\.get|variable|read_number_setting)\(\s*"(TIFFIN_\w+)"'
    ours = {name for file in sources for name in re.findall(read, file.read_text())}
    assert {"TIFFIN_GPU_COPY", "TIFFIN_GPU_BATCH_SIZE"} < ours
    flags = {"TIFFIN" + flag[1:].upper().replace("-", "_") for flag in serve_flags()}
    kubernetes = {"TIFFIN_PORT", "TIFFIN_PORT_7420_TCP_ADDR", "TIFFIN_ETCD_SERVICE_HOST"}
    env = dict.fromkeys(ours - flags | kubernetes, "/absent")
    assert "not a setting" not in run(*doctor, env=env, expect=0)


def test_every_flag_has_a_key_and_a_row_in_the_manual(folder):
    flags = serve_flags()
    assert {"--memory", "--quota", "--etcd", "--http"} < set(flags)
    manual = (ROOT / "docs/reference/settings.md").read_text()
    assert [flag for flag in flags if not re.search(f"`{flag}[` ]", manual)] == []
    for name in (flag[2:] for flag in flags if flag not in ("--config", "--ignore-environment")):
        # No flag takes a date, so nothing starts.
        message = run("serve", "--config", config(folder, f"{name} = 2020-01-01"))
        assert f":1: '{name}': give " in message
