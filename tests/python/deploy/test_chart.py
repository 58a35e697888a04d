"""Tests the chart's values, and runs the pods that it renders."""

import contextlib
import json
import ssl
import urllib.request

import pytest
import yaml
from charts import CHART, EVERYTHING, OWN_SECRETS, Refused, helm, render
from pods import Ports, get, pod_of, secret

import tiffin
from clusters import Etcd
from processes import ROOT, eventually
from services import make_certificate
from tiffin._adapter.settings import ClientSettings, parse_settings

OUTSIDE = {"endpoints": ["https://etcd:2379"]}
ENGINE = EVERYTHING["exampleEngine"]
MISTAKES = {
    "image.repository is not set": {"image": {"repository": ""}},
    "'memroy' not allowed": {"memroy": "1Gi"},
    "'16GB' does not match": {"memory": "16GB"},
    "/disk/paths/0": {"disk": {"paths": ["relative"]}},
    "/etcd/replicas": {"etcd": OWN_SECRETS["etcd"] | {"replicas": 2}},
    "each rendering would make new secrets": {"tokenSecret": ""},
    "Create them yourself": {"etcd": {}},
    "trust the same CA": {"etcd": {"serverSecret": "server"}},
    "is not encrypted": {"externalEtcd": {"endpoints": ["http://etcd:2379"]}},
    "settings but no endpoints": {"externalEtcd": {"caSecret": "ca"}},
    "Set both externalEtcd.user": {"externalEtcd": OUTSIDE | {"user": "tiffin"}},
    "Set metrics.expose=true": {"metrics": {"serviceMonitor": {"enabled": True}}},
    "ServiceMonitor's targets": {"metrics": {"prometheusRule": {"enabled": True}}},
    "Set http.tokenSecret": {"http": {"enabled": True}},
    "Two ports are the same": {"port": 7422},
    "may delete /var/cache/tiffin": {"disk": {"paths": ["/var/cache/tiffin"]}},
    "manages settings.memory": {"settings": {"memory": "1GiB"}},
    "cannot confine a tenant": {"tenantsSecret": "tenants", "settings": {"transport": "ucx"}},
    "Set exampleEngine.image": {"exampleEngine": {"enabled": True}},
    "A tenant's engine needs": {"exampleEngine": ENGINE | {"tokenSecret": "team-a"}},
}


@pytest.mark.parametrize("error", MISTAKES)
def test_a_bad_value_is_refused(folder, error):
    with pytest.raises(Refused, match=error):
        render(folder, OWN_SECRETS | MISTAKES[error])


def test_the_chart_passes_the_linter_and_names_this_release(folder):
    assert "0 chart(s) failed" in helm(folder, "lint", "--strict", values=OWN_SECRETS | EVERYTHING)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert f'\nversion = "{chart["appVersion"]}"\n' in (ROOT / "pyproject.toml").read_text()


def template_of(folder, values):
    return render(folder, OWN_SECRETS | values)["DaemonSet", "tiffin"]["spec"]["template"]


def test_a_setting_restarts_the_nodes_and_a_quota_does_not(folder):
    before = template_of(folder, {})
    assert template_of(folder, {"quotas": {"chat": "1Gi"}}) == before
    assert template_of(folder, {"settings": {"liveness": 9}}) != before


def test_the_memory_limit_follows_the_memory(folder):
    spec = template_of(folder, {"memory": "1Ti", "memoryOverhead": "512Mi"})["spec"]
    resources = spec["containers"][0]["resources"]
    assert resources["limits"]["memory"] == resources["requests"]["memory"] == f"{2**20 + 512}Mi"


@pytest.mark.parametrize(("expose", "host"), [(False, "127.0.0.1"), (True, "[$(HOST_IP)]")])
def test_the_probes_go_where_the_metrics_port_listens(folder, expose, host):
    (container,) = template_of(folder, {"metrics": {"expose": expose}})["spec"]["containers"]
    assert {"name": "TIFFIN_METRICS", "value": f"{host}:7422"} in container["env"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["httpGet"].get("host", "[$(HOST_IP)]") == host


class Installation(contextlib.ExitStack):
    """One node with most options, on an outside etcd that requires TLS and a login."""

    def start(self, folder):
        self.folder, self.ports = folder, Ports()
        self.certificate, key = make_certificate(folder, "tls")
        flags = (f"--cert-file={self.certificate}", f"--key-file={key}")
        self.etcd = Etcd(folder, *flags, scheme="https")
        self.callback(self.etcd.kill)
        for command in (
            "user add root:root-password",
            "user grant-role root root",
            "user add tiffin:password",
            "role add tiffin",
            "role grant-permission tiffin --prefix readwrite /tiffin/gpus/",
            "user grant-role tiffin tiffin",
            "auth enable",
        ):
            self.etcd.control(f"--cacert={self.certificate}", *command.split())
        tls = {"tls.crt": self.certificate.read_text(), "tls.key": key.read_text()}
        self.secrets = {
            "token": {"token": "c" * 64},
            "tenants": {"tenants.toml": f'[team-a]\ntokens = ["{"a" * 64}"]\n'},
            "team-a": {"token": "a" * 64},
            "http-token": {"token": "h" * 64},
            "http-tls": tls,
            "etcd": {"ca.crt": tls["tls.crt"], "password": "password"},
        }
        login = {"caSecret": "etcd", "user": "tiffin", "passwordSecret": "etcd"}
        self.values = EVERYTHING | {
            "tokenSecret": "token",
            "externalEtcd": {"endpoints": [self.etcd.url], **login},
            "cluster": "gpus",
            "memory": "16Mi",
            "disk": {"paths": ["/mnt/a/tiffin", "/mnt/b/tiffin"], "size": "8Mi"},
            "quotas": {"team.search": "1Mi"},
            "settings": {"max-objects": 2_000_000, "disk-compression": True, "liveness": 2},
        }
        self.node = self.enter_context(self.pod("DaemonSet", "tiffin"))
        self.node.wait_until_ready()

    def objects(self):
        secrets = {("Secret", name): secret(name, data) for name, data in self.secrets.items()}
        return render(self.folder, self.values) | secrets

    def pod(self, kind, name):
        return pod_of(self.folder, "host", self.objects(), kind, name, self.ports)

    def connect_engine(self):
        """Returns the engine's pod, and a client with the settings that vLLM's connector gets."""
        engine = self.pod("Deployment", "tiffin-engine")
        config = json.loads(engine.command[engine.command.index("--kv-transfer-config") + 1])
        settings = parse_settings(ClientSettings, config["kv_connector_extra_config"])
        store = self.enter_context(
            tiffin.connect(settings.address, 30, token_file=settings.token_file or None)
        )
        return engine, store.namespace(f"{settings.namespace or 'vllm'}/digest")


@pytest.fixture
def installation(folder):
    with Installation() as running:
        running.start(folder)
        yield running


def test_the_values_reach_the_node(installation):
    node = installation.node
    stats = json.loads(node.run("tiffin", "stats", "--json").stdout)
    assert (stats["memory_capacity_bytes"], stats["max_objects"]) == (16 << 20, 2_000_000)
    assert [*node.host_root.glob("mnt/*/tiffin/tiffin.records")] != []
    assert stats["disk_capacity_bytes"] > 8 << 20
    assert "tiffin_healthy 1" in get(node.port("metrics"), "/metrics")[1]

    url = f"https://127.0.0.1:{node.port('https')}/status"
    context = ssl.create_default_context(cafile=installation.certificate)
    request = urllib.request.Request(url, headers={"Authorization": "Bearer " + "h" * 64})
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(request) as response:
        assert response.status == 200

    _, store = installation.connect_engine()
    assert store.put("key", b"value")
    assert node.run("tiffin", "get", "--namespace", "vllm/digest", "key").stdout == "value"
    doctor = node.run("tiffin", "doctor")
    assert (doctor.returncode, doctor.stderr) == (0, ""), doctor.stdout
    assert node.unmounted_files() == []


def test_a_node_without_etcd_is_alive_but_not_ready(installation):
    node = installation.node
    installation.etcd.kill()
    assert eventually(lambda: not node.passes("readiness"))
    assert node.passes("startup")
    assert node.passes("liveness")
    installation.etcd.start()
    node.wait_until_ready()


def test_a_tenants_engine_reaches_only_its_own_namespaces(installation):
    installation.values["exampleEngine"] = ENGINE | {"tenant": "team-a", "tokenSecret": "team-a"}
    engine, store = installation.connect_engine()
    assert [volume for volume in engine.spec["volumes"] if "hostPath" in volume] == []
    assert store.put("key", b"value")
    with pytest.raises(tiffin.Error, match="team-a"):
        store.namespace("team-b").put("key", b"value")


def test_a_node_follows_its_mounted_files_without_a_restart(installation):
    node = installation.node
    _, store = installation.connect_engine()
    assert store.namespace("team.search").put("key", b"value")

    def has_quota(size):
        return f'{{name="team.search"}} {size}\n' in get(node.port("metrics"), "/metrics")[1]

    def admits(token):
        with contextlib.suppress(tiffin.Error):
            tiffin.connect(f"tcp://127.0.0.1:{node.port('data')}", 30, token).close()
            return True
        return False

    assert (has_quota(1 << 20), admits(b"c" * 64), admits(b"n" * 64)) == (True, True, False)
    installation.values["quotas"] = {"team.search": "2Mi"}
    installation.secrets["token"] = {"token": f"{'c' * 64}\n{'n' * 64}\n"}
    node.update_files(installation.objects())
    assert eventually(lambda: has_quota(2 << 20) and admits(b"n" * 64))
    assert admits(b"c" * 64)
