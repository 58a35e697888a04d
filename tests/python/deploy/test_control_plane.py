"""Installs the chart on a real API server, and runs the pods that its controllers create."""

import base64
import contextlib
import socket
import ssl
import tempfile
from pathlib import Path

import pytest
from charts import EVERYTHING, ControlPlane, Refused, Release, by_name, helm
from pods import Pod, Ports

import tiffin
from processes import eventually

HOSTS = {"plain": None, "nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "reserved": "database"}
SMALL = {"memory": "16Mi", "disk": {"size": "32Mi"}}


def host(name, taint):
    spec = {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec}


def operator_kind(kind):
    """Registers a kind of the Prometheus Operator, without the operator's schema."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def plane():
    with tempfile.TemporaryDirectory(prefix="tiffin-test-") as folder, ControlPlane() as running:
        running.start(Path(folder))
        kinds = map(operator_kind, ("ServiceMonitor", "PrometheusRule"))
        Release(running).create(*(host(*each) for each in HOSTS.items()), *kinds)
        # A kubelet's first report would remove this taint.
        running.kubectl("taint", "nodes", "--all", "node.kubernetes.io/not-ready-")
        running.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield running


@pytest.fixture
def release(plane):
    created = Release(plane)
    created.allow_host_access()
    return created


def host_of(pod):
    affinity = pod["spec"]["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return term["matchFields"][0]["values"][0]


def secrets_of(release):
    found = release.get("secrets", "--selector=app.kubernetes.io/name=tiffin")
    return {each["metadata"]["name"]: each["data"] for each in found}


def test_a_default_installation_forms_a_cluster_on_its_own_etcd(release, folder):
    release.helm("install", values=SMALL)
    objects, ports = by_name(release.get("configmaps,secrets")), Ports()
    daemons = {host_of(pod): pod["spec"] for pod in release.pods("node", 3)}
    assert sorted(daemons) == ["amd", "nvidia", "plain"]
    members = {pod["metadata"]["name"]: pod["spec"] for pod in release.pods("etcd", 3)}

    with contextlib.ExitStack() as stack:

        def run(specs):
            pods = [Pod(folder, *each, objects, ports) for each in specs.items()]
            for pod in [*map(stack.enter_context, pods)]:
                pod.wait_until_ready()
            return pods

        etcd, nodes = run(members), run(daemons)
        listing = nodes[0].run("tiffin", "cluster").stdout
        assert all(name in listing for name in daemons)

        # The processes here use the name localhost, so check the names that pods would use.
        context = ssl.create_default_context(cafile=nodes[0].path("/etc/tiffin/secrets/etcd-ca"))
        config = objects["ConfigMap", "tiffin"]["data"]["tiffin.toml"]
        for member in etcd:
            name = f"{member.host}.{member.spec['subdomain']}.{release.namespace}.svc"
            assert f"https://{name}:2379" in config
            connection = socket.create_connection(("127.0.0.1", member.port("client")))
            anonymous = context.wrap_socket(connection, server_hostname=name)
            with anonymous, pytest.raises(ssl.SSLError, match="certificate"):
                anonymous.recv(1)

        # A node can still rejoin without the member that it tries first.
        etcd[0].process.kill()
        etcd[0].process.wait()
        with tiffin.connect(nodes[0].path("/run/tiffin/tiffin.sock"), timeout=60) as store:
            assert store.put("key", b"value", pin=tiffin.Pin.HARD)
            etcd[1].wait_until_ready()
            nodes[0].stop()
            nodes[0].start().wait_until_ready()
        assert eventually(lambda: nodes[1].run("tiffin", "get", "key").stdout == "value")

        # A new image also restarts etcd's members, one at a time.
        etcd[0].start().wait_until_ready()
        for member in etcd[1:]:
            member.process.terminate()
            member.process.wait()
            member.start().wait_until_ready()
        for node in nodes:
            node.wait_until_ready()
        assert eventually(lambda: nodes[2].run("tiffin", "get", "key").stdout == "value")
        assert [pod.unmounted_files() for pod in etcd + nodes] == [[]] * 6


def test_nothing_changes_a_generated_secret(release):
    release.helm("install", values={})
    first = secrets_of(release)
    assert len(first) == 3
    assert len(base64.b64decode(first["tiffin-token"]["token"])) == 64

    release.helm("upgrade", values=SMALL)
    assert secrets_of(release) == first

    rotated = base64.b64encode(b"rotated by hand").decode()
    release.kubectl("patch", "secret/tiffin-token", f'--patch={{"data":{{"token":"{rotated}"}}}}')
    release.helm("rollback", "1")
    release.helm("uninstall")
    release.helm("install", values={})
    assert secrets_of(release) == first | {"tiffin-token": {"token": rotated}}

    with pytest.raises(Refused, match=r"installed with 3 members.*etcd\.replicas=3"):
        release.helm("upgrade", values={"etcd": {"replicas": 5}})
    release.kubectl("delete", "secret/tiffin-etcd-client")
    with pytest.raises(Refused, match="Only one of the Secrets"):
        release.helm("upgrade", values={})
    release.kubectl("delete", "secret/tiffin-etcd-server")
    release.helm("upgrade", values={})
    assert secrets_of(release)["tiffin-etcd-client"] != first["tiffin-etcd-client"]
    release.kubectl("delete", "secret/tiffin-token")
    with pytest.raises(Refused, match="a node with a new token could not join"):
        release.helm("upgrade", values={})


def test_every_option_is_accepted_and_an_upgrade_restores_a_deleted_daemon_set(release):
    release.helm("install", values=EVERYTHING)
    # Helm may drop a misspelt field with a warning.
    manifest = helm(release.plane.folder, "get", "manifest", "tiffin", "-n", release.namespace)
    release.kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", stdin=manifest)
    release.pods("engine", 1)

    (monitor,) = release.get("servicemonitors")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    (service,) = release.get("services", selector(monitor["spec"]["selector"]["matchLabels"]))
    (port,) = service["spec"]["ports"]
    assert port["name"] == monitor["spec"]["endpoints"][0]["port"]
    pods = release.pods("node", 3)
    scraped = release.get("pods", selector(service["spec"]["selector"]))
    assert by_name(scraped).keys() == by_name(pods).keys()
    assert port["targetPort"] in [
        each["name"] for each in pods[0]["spec"]["containers"][0]["ports"]
    ]
    (rules,) = release.get("prometheusrules")
    targets = f'job="{service["metadata"]["name"]}",namespace="{release.namespace}"'
    assert all(targets in rule["expr"] for rule in rules["spec"]["groups"][0]["rules"])

    # The manual stops all nodes in this way, for a new protocol version.
    release.kubectl("delete", "daemonset/tiffin")
    release.helm("upgrade", values=EVERYTHING)
    assert len(release.get("daemonsets")) == 1


def selector(labels):
    return "--selector=" + ",".join(f"{name}={value}" for name, value in labels.items())


def test_only_the_nodes_need_a_privileged_namespace(plane):
    release = Release(plane)
    engine = EVERYTHING["exampleEngine"] | {"tenant": "team-a", "tokenSecret": "team-a"}
    release.helm("install", values={"tenantsSecret": "tenants", "exampleEngine": engine})
    release.pods("etcd", 3)
    release.pods("engine", 1)
    assert eventually(lambda: "violates PodSecurity" in release.kubectl("get", "events"))
    release.pods("node", 0)
