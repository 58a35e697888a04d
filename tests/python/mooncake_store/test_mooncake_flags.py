"""Tests the settings of the two commands, in every form that Mooncake accepts."""

import re
import subprocess

import pytest

from masters import THEIRS
from tiffin import InvalidArgument
from tiffin_mooncake.policy import Policy
from tiffin_mooncake.servers import memory_server
from tiffin_mooncake.servers.command import settings_of
from tiffin_mooncake.servers.master import policy_of
from tiffin_mooncake.servers.master_flags import FLAGS

PROTECTIVE = Policy(lease_ms=30_000, liveness_seconds=60, evict_soft_pins=False)
YAML = (
    "default_kv_lease_ttl: 30s\nclient_live_ttl_sec: 60\nallow_evict_soft_pinned_objects: false\n"
)
JSON = """{"default_kv_lease_ttl": 30000, "client_live_ttl_sec": 60,
"allow_evict_soft_pinned_objects": false}"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def policy(*arguments):
    return policy_of(settings_of(arguments, FLAGS))


@pytest.mark.parametrize(
    ("program", "flags"), [("mooncake_master", FLAGS), ("mooncake_client", memory_server.FLAGS)]
)
def test_every_flag_of_mooncake_is_taken_and_has_its_default(program, flags):
    message = subprocess.run([THEIRS / program, "--help"], capture_output=True, text=True).stdout
    listed = re.findall(
        r'^    -(\w+) \(.*?type:\s+\w+\s+default:\s+("[^"]*"|\S+)', message, re.M | re.S
    )
    defaults = {name: text.strip('"') for name, text in listed if not name.startswith("help")}
    del defaults["version"]
    assert len(defaults) > 40
    defaults.pop("metadata_server", None)
    given = settings_of([f"--{name}={text}" for name, text in defaults.items()], flags)
    honoured = {name: flag.default for name, flag in flags.items() if flag.help}
    assert {name: getattr(given, name) for name in honoured} == honoured


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-default_kv_lease_ttl 5s", {"lease_ms": 5000}),
        ("--default-kv-lease-ttl=+250MS", {"lease_ms": 250}),
        ("--default_kv_lease_ttl=1 --default_kv_lease_ttl=24h", {"lease_ms": 86_400_000}),
        ("--default_kv_soft_pin_ttl=30m --", {"soft_pin_ms": 1_800_000}),
        ("--max_kv_soft_pin_ttl=18446744073709551615", {"max_soft_pin_ms": 31_536_000_000}),
        ("--client_ttl=0x10", {"liveness_seconds": 16}),
        ("--client_ttl 3600", {"liveness_seconds": 600}),
        ("--enable_offload -v -1 --enable_multi_tenants=Y", {"offload": True, "tenants": True}),
        ("--noallow_evict_soft_pinned_objects", {"evict_soft_pins": False}),
        ("--allow_evict_soft_pinned_objects false", {"evict_soft_pins": False}),
        ("-allow_evict_soft_pinned_objects=0", {"evict_soft_pins": False}),
        ("--enable_disk_eviction=NO", {"evict_from_disk": False}),
        ("--newer=1 --nolater --undefok=newer,later --root_fs_dir=", {}),
        ("--etcd_endpoints=unused:2379", {}),
    ],
)
def test_forms_of_flags(line, expected):
    assert policy(*line.split()) == Policy(**expected)


def test_flag_files_and_variables(home, monkeypatch):
    (home / "inner").write_text("--default_kv_lease_ttl 30s\n")
    lines = ["# A comment", "", "  --flagfile=~/inner", "--client_ttl=5", "another_program"]
    lines += ["--enable_offload", "other *", "--tryfromenv=client_ttl,port"]
    (home / "outer").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    monkeypatch.setenv("FLAGS_client_ttl", "60")
    monkeypatch.setenv("FLAGS_allow_evict_soft_pinned_objects", "false")
    arguments = [
        "--client_ttl=3",
        "--flagfile=~/outer",
        "--fromenv=allow_evict_soft_pinned_objects",
    ]
    assert policy(*arguments) == PROTECTIVE
    assert policy(*arguments, "--client_ttl=3").liveness_seconds == 3
    (home / "inner").write_text("--flagfile=~/outer")
    with pytest.raises(InvalidArgument, match="includes itself"):
        policy(*arguments)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", YAML.encode()),
        ("a.yml", f"---\n# Größe\n{YAML}root_fs_dir:\nnewer_key: 1\n".encode("latin-1")),
        ("a.yaml", YAML.replace("\n", "\r\n").encode("utf-16")),
        ("a.yaml", YAML.replace(": ", ":\t").replace("false", "Off").encode("utf-8-sig")),
        ("a.json", JSON.encode()),
        ("a.JSON", JSON.replace("30000", '"30s"').replace("60", "6e1").encode("utf-16")),
        ("a.json", JSON.replace("}", ', /* , */ "pod_name": "a//b,}", // Last\n}').encode()),
    ],
)
def test_config_files(home, name, data):
    (home / name).write_bytes(data)
    assert policy(f"--config_path=~/{name}") == PROTECTIVE
    assert policy("--client_ttl=10", "--config_path", f"~/{name}").liveness_seconds == 10


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "allow_evict_soft_pinned_object: no", "write allow_evict_soft_pinned_objects"),
        ("a.yaml", "master:\n  rpc_port: 1", "line 1 has nested values"),
        ("a.yaml", "", "it is empty"),
        ("a.yaml", "allow_evict_soft_pinned_objects:", "give true or false"),
        ("a.yaml", "rpc_port=1", "not a mapping"),
        ("a.yaml", "rpc_port: 1\nrpc_port: 2", "two values"),
        ("a.yaml", "root_fs_dir: /mnt", "use --enable_offload"),
        ("a.json", '{"default_kv_lease_ttl": -1}', "default_kv_lease_ttl in .* give milliseconds"),
        ("a.json", '{\n"rpc_port" 1}', "line 2"),
        pytest.param("a.json", "[" * 100_000, "write it like", id="deep"),
    ],
)
def test_bad_config_files(home, name, text, message):
    (home / name).write_text(text)
    with pytest.raises(InvalidArgument, match=message):
        policy(f"--config_path=~/{name}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--port", "--port has no value"),
        ("--default_kv_lease_ttl=soon", "give milliseconds, or a time such as 500ms"),
        ("--enable_offload=perhaps", "give true or false"),
        ("--eviction_ratio=5%", "give a number"),
        ("stray", "'stray' is not a flag"),
        ("--client_tll=3", "write --client_ttl"),
        ("--config_path=~/missing.yaml", "cannot read"),
        ("--fromenv=port", "set FLAGS_port"),
        ("--root_fs_dir=/mnt", "use --enable_offload"),
        ("--tenant_quota_connector_uri=quotas.yaml", "--quota mooncake/TENANT=SIZE"),
        ("--enable_ha --ha_backend_type=redis --ha_backend_connstring=a:1", "needs etcd"),
        ("--tiffin_address=@a --default_kv_lease_ttl=5s", "--lookup-lease-ms"),
        ("--tiffin_address=@a --noallow_evict_soft_pinned_objects", "with_hard_pin"),
    ],
)
def test_refusals_name_the_remedy(line, message):
    with pytest.raises(InvalidArgument, match=message):
        policy(*line.split())
