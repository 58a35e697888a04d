"""Tests the comparison benchmark: a small run, its byte verification, verdicts and files."""

import contextlib
import json
import subprocess
import sys

import pytest

import tiffin
from processes import PROGRAM, ROOT
from tiffin.bench.compare import comparison, systems, table
from tiffin.bench.compare.page import BEGIN, END
from tiffin.bench.compare.processes import ClientGroup
from tiffin.bench.compare.results import Row, Target

GET = "local get, 1 MiB, 1 client"
LARGE_NODE = ("one exists, 10×", "one get, 10×", "one put, 10×", "memory for each")


def bench(folder, *rows, rounds=1, expect=0):
    command = [PROGRAM, "bench", "--working-set=64MiB", f"--rounds={rounds}", "--objects=1000"]
    command += ["--results=results.json", "--page=page.md", *(f"--rows={row}" for row in rows)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done


def test_a_rerun_of_some_rows_changes_only_those(folder):
    page = folder / "page.md"
    page.write_text(f"before\n{BEGIN}\n{END}\nafter\n")
    rows = (GET, "disk read, 1 MiB", "remote get, 1 MiB, 2", "p99 of exists", *LARGE_NODE)
    console = bench(folder, *rows).stdout
    first = table.from_markdown(page.read_text())
    assert len(first) == 8
    # The page has bare ratios. The console and the JSON also have the targets and verdicts.
    assert all(float(line[-2]) > 0 for line in first)
    assert console.count(": met)") + console.count(": missed)") == 8
    records = json.loads((folder / "results.json").read_text())
    assert all(record["outcomes"][0]["verdict"] in ("met", "missed") for record in records)

    bench(folder, "local load, 16 KiB pages, 1")
    second = table.from_markdown(page.read_text())
    assert second.pop(1)[0] == "local load, 16 KiB pages, 1 client"
    assert second == first
    assert page.read_text().startswith("before\n")
    assert page.read_text().endswith("\nafter\n")
    assert len(json.loads((folder / "results.json").read_text())) == 9
    assert "16 KiB pages" in (folder / "page.svg").read_text()

    assert "run all rows" in bench(folder, GET, rounds=2, expect=1).stderr
    assert GET in bench(folder, "no such work", expect=1).stderr


def test_the_rows_that_need_a_disk_tier_have_samples_and_verdicts(folder, capsys):
    """The GPU kit's test runs the rows for the cluster, the first pass and mixed sizes."""
    rows = ("busy disk", "objects on disk", "private memory")
    settings = systems.BenchConfig(str(PROGRAM), 64 << 20, 1, 1000, folder, rows)
    assert comparison.run(settings, None, None, as_json=True)
    records = json.loads(capsys.readouterr().out)
    assert [len(record["samples"]) for record in records] == [2, 1, 2, 2, 2, 2]
    assert [len(record["outcomes"]) for record in records] == [1, 0, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("row", "call", "wrong_result", "message"),
    [
        ("first pass of puts", "get_into", None, "a value was lost"),
        ("first pass of puts", "get_into", 1 << 20, "other bytes"),
        ("restart until readable", "get_many", [], "a flushed value was lost"),
    ],
)
def test_a_wrong_read_fails_a_row_that_measures_its_own_baseline(
    monkeypatch, folder, capsys, row, call, wrong_result, message
):
    monkeypatch.setattr(tiffin.Store, call, lambda *_: wrong_result)
    settings = systems.BenchConfig(str(PROGRAM), 2 << 20, 1, 1000, folder, (row,))
    assert not comparison.run(settings, None, None, as_json=True)
    (record,) = json.loads(capsys.readouterr().out)
    assert message in record["failures"]["Tiffin"]
    assert record["samples"] == {}


def test_one_wrong_byte_fails_that_system_in_that_row_alone(monkeypatch, folder, capsys):
    nodes, start, run = [], systems.running_node, ClientGroup.run

    @contextlib.contextmanager
    def recording_node(*arguments):
        with start(*arguments) as node:
            nodes.append(node)
            yield node

    def corrupting_run(group, step, *arguments):
        if step == "get" and len(nodes) == 1:
            with contextlib.suppress(tiffin.Unavailable), tiffin.connect(nodes[0].address) as store:
                for key in store.keys(limit=1):
                    value = bytearray(store.get(key))
                    value[-1] ^= 1
                    store.put(key, value, overwrite=True)
        return run(group, step, *arguments)

    monkeypatch.setattr(systems, "running_node", recording_node)
    monkeypatch.setattr(ClientGroup, "run", corrupting_run)
    rows = (GET, "local get, 32 MiB, 1 client")
    settings = systems.BenchConfig(str(PROGRAM), 64 << 20, 1, 1000, folder, rows)
    assert not comparison.run(settings, None, None, as_json=True)
    corrupted, intact = json.loads(capsys.readouterr().out)
    assert "differ from those that were written" in corrupted["failures"]["Tiffin"]
    assert sorted(corrupted["samples"]) == ["baseline: memcpy", "baseline: streaming copy"]
    assert corrupted["outcomes"] == []
    assert intact["failures"] == {}
    assert intact["samples"]["Tiffin"][0] > 0


@pytest.mark.root
def test_the_peers_command_adds_a_peers_column():
    command = [sys.executable, "-m", "benchmarks.peers", "--working-set=64MiB", "--rounds=1"]
    command += ["--mooncake=.venv-mooncake", "--rows=drop-in get", "--json"]
    (row,) = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert (sorted(row["samples"]), row["failures"]) == (["Mooncake", "Tiffin"], {})


COMPARED = ("Mooncake", "Redis")


@pytest.mark.parametrize(
    ("unit", "target", "others", "shown"),
    [
        ("GB/s", Target(COMPARED, 2), {"Mooncake": 1, "Redis": 2}, "2 Redis (≥ 2: met)"),
        ("GB/s", Target(COMPARED, 2), {"Redis: a": 1, "Redis: b": 8}, "0.5 Redis (≥ 2: missed)"),
        ("GB/s", Target(COMPARED, 2), {"Redis": 1}, "4 Redis (≥ 2: undecided)"),
        ("µs", Target(COMPARED, 30), {"Mooncake": 80, "Redis": 400}, "20 Mooncake (≥ 30: missed)"),
        ("ms", Target(("baseline",), under=1.5), {"baseline": 2}, "2 (< 1.5: missed)"),
        ("ms", Target(("baseline",), under=1.5), {"baseline": 8}, "0.5 (< 1.5: met)"),
        ("%", Target((), under=1), {}, "(< 1: missed)"),
    ],
)
def test_a_ratio_is_against_the_best_system_and_its_target_can_be_hidden(
    unit, target, others, shown
):
    samples = {system: [figure] for system, figure in {"Tiffin": 4, **others}.items()}
    row = Row("work", unit, [target], samples)
    assert "".join(table.cells(row)[-2:]) == shown
    assert "".join(table.cells(row, show_targets=False)[-2:]) == shown.partition("(")[0].strip()
