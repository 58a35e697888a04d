"""Tests the alert rules with promtool, and their metrics against those of a real node."""

import re
import subprocess
from pathlib import Path

import yaml
from charts import CHART, EVERYTHING, OWN_SECRETS, render

from processes import ROOT

RULES = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]
CASES = Path(__file__).with_name("alert_cases.yaml")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_alert_fires_for_its_fault_and_none_for_a_restart():
    assert "SUCCESS" in promtool("test", "rules", CASES)
    assert [rule["alert"] for rule in RULES if rule["alert"] not in CASES.read_text()] == []


def test_the_charts_rules_are_valid(folder):
    rules = render(folder, OWN_SECRETS | EVERYTHING)["PrometheusRule", "tiffin"]["spec"]
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    assert f"{len(RULES)} rules found" in promtool("check", "rules", folder / "rules.yaml")


def test_a_node_exports_the_metrics_of_the_rules(store):
    store.put("key", b"value")
    exported = set(re.findall(r"^tiffin_\w+", store.metrics(), re.MULTILINE))
    used = {name for rule in RULES for name in re.findall(r"tiffin_\w+", rule["expr"])}
    # Only a node with a bucket has this one.
    assert used - exported <= {"tiffin_object_store_available"}
    assert "`object_store_available` | Gauge" in (ROOT / "docs/reference/metrics.md").read_text()


def test_every_alert_is_documented():
    manual = (ROOT / "docs/operations/kubernetes.md").read_text()
    assert [rule["alert"] for rule in RULES if f"`{rule['alert']}`" not in manual] == []
