"""Renders the chart with Helm, and runs a real Kubernetes control plane to install it on."""

import contextlib
import json
import secrets
import subprocess
import time

import yaml

from clusters import Etcd, free_port
from processes import ROOT, eventually
from services import make_certificate

CHART = ROOT / "deploy/chart"
TOOLS = ROOT / ".conda-kubernetes/bin"
IMAGE = {"image": {"repository": "tiffin"}}
OWN_SECRETS = {"tokenSecret": "token", "etcd": {"serverSecret": "server", "clientSecret": "client"}}
EVERYTHING = {
    "tenantsSecret": "tenants",
    "quotas": {"chat": "1Gi"},
    "http": {"enabled": True, "tokenSecret": "http-token", "tlsSecret": "http-tls"},
    "metrics": {
        "expose": True,
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "prometheusRule": {"enabled": True},
    },
    "exampleEngine": {"enabled": True, "image": "vllm", "model": "model"},
}


class Refused(Exception):
    pass


def _run(folder, program, *arguments, stdin=None):
    # Nothing is inherited, so the developer's own cluster is out of reach.
    environment = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    command = [TOOLS / program, *map(str, arguments)]
    done = subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True)
    if done.returncode != 0:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


def helm(folder, *arguments, values=None):
    if values is None:
        return _run(folder, "helm", *arguments)
    return _run(folder, "helm", *arguments, CHART, "--values=-", stdin=json.dumps(IMAGE | values))


def render(folder, values):
    """Returns the objects of `helm template`, by kind and name."""
    text = helm(folder, "template", "tiffin", "--namespace=cache", values=values)
    return by_name(filter(None, yaml.safe_load_all(text)))


def by_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


class ControlPlane(contextlib.ExitStack):
    """An API server and the controllers that create pods. No scheduler or kubelet runs them."""

    def start(self, folder):
        self.folder = folder
        etcd = Etcd(folder)
        self.callback(etcd.kill)
        certificate, key = make_certificate(folder, "kubernetes")
        port, token = free_port(), secrets.token_hex()
        (folder / "users.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(json.dumps(config))
        # Most clusters that enforce Pod Security default to this level.
        security = {
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            "defaults": {"enforce": "baseline"},
        }
        admission = {
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "AdmissionConfiguration",
            "plugins": [{"name": "PodSecurity", "configuration": security}],
        }
        (folder / "admission.json").write_text(json.dumps(admission))
        self._serve(
            "kube-apiserver",
            f"--etcd-servers={etcd.url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder / 'users.csv'}",
            "--authorization-mode=RBAC",
            f"--admission-control-config-file={folder / 'admission.json'}",
            "--service-account-issuer=test",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
        )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            assert time.monotonic() < deadline, (folder / "kube-apiserver.log").read_text()[-4000:]
            time.sleep(0.3)
        self._serve(
            "kube-controller-manager",
            f"--kubeconfig={folder / 'kubeconfig'}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=daemonset,statefulset,deployment,replicaset,serviceaccount",
        )

    def _serve(self, program, *flags):
        with (self.folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen([TOOLS / program, *flags], env={}, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)

    def kubectl(self, *arguments, stdin=None):
        return _run(self.folder, "kubectl", *arguments, stdin=stdin)

    def _is_ready(self):
        with contextlib.suppress(Refused):
            return self.kubectl("get", "--raw=/readyz") == "ok"
        return False


class Release:
    """The release `tiffin`, in a namespace of its own."""

    def __init__(self, plane):
        self.plane = plane
        self.namespace = f"test-{secrets.token_hex(4)}"
        plane.kubectl("create", "namespace", self.namespace)

    def allow_host_access(self):
        label = "pod-security.kubernetes.io/enforce=privileged"
        self.plane.kubectl("label", "namespace", self.namespace, label)

    def helm(self, verb, *arguments, values=None):
        flag = f"--namespace={self.namespace}"
        return helm(self.plane.folder, verb, flag, "tiffin", *arguments, values=values)

    def kubectl(self, *arguments, stdin=None):
        return self.plane.kubectl(f"--namespace={self.namespace}", *arguments, stdin=stdin)

    def create(self, *objects):
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--filename=-", stdin=json.dumps(listing))

    def get(self, kinds, *flags):
        return json.loads(self.kubectl("get", kinds, "--output=json", *flags))["items"]

    def pods(self, component, count):
        """Waits until the controllers have created that many pods, and returns them."""
        selector = f"--selector=app.kubernetes.io/component={component}"
        assert eventually(lambda: len(self.get("pods", selector)) == count)
        return self.get("pods", selector)
