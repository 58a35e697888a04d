"""Runs a pod's container as a plain process, in place of a kubelet.

The command, variables, files and probes are those of the pod. Only addresses change, to free ports
on loopback, and absolute paths, to a folder that stands for the container's file system.
"""

import base64
import contextlib
import http.client
import os
import re
import subprocess
import tempfile
from pathlib import Path

from clusters import free_port
from processes import PROGRAM, eventually


def secret(name, data):
    encoded = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": encoded}


def get(port, path):
    """Returns the status and the body, or status 0 if nothing answers."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as server:
        try:
            server.request("GET", path)
            response = server.getresponse()
            return response.status, response.read().decode()
        except OSError as error:
            return 0, str(error)


class Ports(dict):
    """Maps a host's name and a port in the chart to a free port."""

    def __missing__(self, key):
        self[key] = free_port()
        return self[key]


class Pod:
    """`objects` has the ConfigMaps and Secrets, by kind and name."""

    def __init__(self, folder, host, spec, objects, ports):
        self.host, self.spec, self.ports = host, spec, ports
        (self.container,) = spec["containers"]
        self.host_root = folder / host
        self.root = Path(tempfile.mkdtemp(dir=folder))
        self.process = None
        self.update_files(objects)
        for mount in self.container["volumeMounts"]:
            source, target = self._source(mount["name"]), self.path(mount["mountPath"])
            source.mkdir(parents=True, exist_ok=True)
            if target.resolve() != source:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(source)
        fields = {"status.hostIP": "127.0.0.1", "spec.nodeName": host, "metadata.name": host}
        self.variables = {}
        for each in self.container["env"]:
            value = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            self.variables[each["name"]] = self._expand(value)
        self.command = [self._localise(self._expand(word)) for word in self.container["command"]]
        self.environment = {name: self._localise(value) for name, value in self.variables.items()}
        self.environment["PATH"] = f"{Path(PROGRAM).parent}:{os.environ['PATH']}"

    def path(self, path):
        return self.root / path.lstrip("/")

    def port(self, name):
        (number,) = (each for each in self.container["ports"] if each["name"] == name)
        return self.ports[self.host, number["containerPort"]]

    def _source(self, name):
        volume = next((each for each in self.spec["volumes"] if each["name"] == name), {})
        if "hostPath" in volume:
            return self.host_root / volume["hostPath"]["path"].lstrip("/")
        return self.root.with_name(f"{self.root.name}-{name}")

    def _expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda match: self.variables[match[1]], text)

    def _localise(self, text):
        def member(match):
            return f"localhost:{self.ports[match[1], int(match[2])]}"

        def own(match):
            address = match[1].replace("0.0.0.0", "127.0.0.1")
            return f"{address}:{self.ports[self.host, int(match[2])]}"

        text = re.sub(r"(0\.0\.0\.0|\[?127\.0\.0\.1\]?):(\d{4})\b", own, text)
        text = re.sub(r"([\w-]+)\.[\w.-]+\.svc:(\d+)", member, text)
        return re.sub(r'(?:^|(?<=["=]))/(?=(etc|mnt|run|var)/)', f"{self.root}/", text)

    def update_files(self, objects):
        """Replaces all files of a volume at once, with the links that a kubelet uses for that."""
        for volume in (each for each in self.spec["volumes"] if "projected" in each):
            folder = self._source(volume["name"])
            folder.mkdir(exist_ok=True)
            version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
            for source in volume["projected"]["sources"]:
                for name, text in self._files(source, objects).items():
                    (version / name).parent.mkdir(exist_ok=True)
                    (version / name).write_text(text)
                    (version / name).chmod(volume["projected"].get("defaultMode", 0o644))
            (folder / "..new").symlink_to(version.name)
            (folder / "..new").replace(folder / "..data")
            for entry in version.iterdir():
                with contextlib.suppress(FileExistsError):
                    (folder / entry.name).symlink_to(f"..data/{entry.name}")

    def _files(self, source, objects):
        if "configMap" in source:
            data = objects["ConfigMap", source["configMap"]["name"]]["data"]
            return {name: self._localise(text) for name, text in data.items()}
        data = objects["Secret", source["secret"]["name"]]["data"]
        items = source["secret"].get("items") or [{"key": key, "path": key} for key in data]
        return {item["path"]: base64.b64decode(data[item["key"]]).decode() for item in items}

    def start(self):
        self.log = self.root.with_name(f"{self.root.name}.log")
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.environment, cwd=self.root, stdout=log, stderr=log
            )
        return self

    def run(self, *command):
        """Does what `kubectl exec` does."""
        options = {"env": self.environment, "capture_output": True, "text": True}
        return subprocess.run(command, cwd=self.root, **options)

    def passes(self, probe):
        assert self.process.poll() is None, self.log.read_text()
        action = self.container[f"{probe}Probe"]
        if "exec" in action:
            return self.run(*action["exec"]["command"]).returncode == 0
        return get(self.port(action["httpGet"]["port"]), action["httpGet"]["path"])[0] == 200

    def wait_until_ready(self):
        assert eventually(lambda: self.passes("readiness")), self.log.read_text()

    def stop(self):
        self.process.terminate()
        status = self.process.wait(self.spec.get("terminationGracePeriodSeconds", 30))
        assert status == 0, self.log.read_text()

    def unmounted_files(self):
        """Returns what the process wrote outside its volumes, which are links that this skips."""
        return [name for _, _, names in os.walk(self.root) for name in names]

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


def pod_of(folder, host, objects, kind, name, ports):
    return Pod(folder, host, objects[kind, name]["spec"]["template"]["spec"], objects, ports)
