"""`tiffin replay`, the policy that it measures, and a node's own traces."""

import collections
import functools
import json
import subprocess
from xml.etree import ElementTree

import pytest

import tiffin
import traces
from processes import PROGRAM, Node, eventually


def replay(*words, expect=0):
    done = subprocess.run([PROGRAM, "replay", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done.stderr if expect else done.stdout


def report(path, *words):
    return json.loads(replay(path, "--json", *words))


def tokens(*blocks):
    return "--capacity-tokens", ",".join(str(count * traces.BLOCK_TOKENS) for count in blocks)


def plain_lru(requests, capacity):
    cached, hits = collections.OrderedDict(), 0
    for ids in requests:
        hits += next((at for at, block in enumerate(ids) if block not in cached), len(ids))
        for block in reversed(ids):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits


def best_of_all_choices(blocks, capacity):
    @functools.cache
    def best(at, cached):
        if at == len(blocks):
            return 0
        both = cached | {blocks[at]}
        choices = [both] if len(both) <= capacity else [both - {gone} for gone in both]
        return (blocks[at] in cached) + max(best(at + 1, kept) for kept in choices)

    return best(0, frozenset())


@pytest.mark.parametrize("workload", ["chat", "popular"])
def test_lru_is_what_a_plain_model_gives(folder, workload):
    requests = list(traces.generate(workload, 1, 8, 10_000))
    path = traces.write(folder / "trace", requests)
    for point in report(path, *tokens(5, 100, 700), "--policy", "lru")["points"]:
        capacity = point["capacity_tokens"] // traces.BLOCK_TOKENS
        assert point["hit_tokens"] == plain_lru(requests, capacity) * traces.BLOCK_TOKENS


def test_the_optimum_is_the_best_of_all_choices(folder):
    blocks = [ids[0] % 7 for ids in traces.generate("uniform", 2, 1, 60)]
    path = traces.write(folder / "trace", [[block] for block in blocks])
    hits = report(path, *tokens(3), "--policy", "optimal")["hit_tokens"]
    assert hits == best_of_all_choices(blocks, 3) * traces.BLOCK_TOKENS


def test_a_partial_block_is_asked_for_but_never_hit(folder):
    (folder / "trace").write_text('{"input_length": 1200, "hash_ids": [1, 2, 3]}\n' * 2)
    result = report(folder / "trace", "--capacity-tokens", "1M")
    assert (result["hit_tokens"], result["input_tokens"]) == (1024, 2400)


@pytest.mark.parametrize(("longest", "blocks"), [(1, 25_000), (8, 40_000), (40, 40_000)])
@pytest.mark.parametrize("workload", traces.WORKLOADS)
def test_the_default_is_never_far_below_lru(folder, workload, longest, blocks):
    path = traces.write(folder / "trace", traces.generate(workload, 11, longest, blocks))
    for point in report(path, *tokens(400, traces.CAPACITY))["points"]:
        assert point["hit_ratio"] >= 0.98 * point["lru_hit_ratio"]


@pytest.mark.parametrize(("workload", "gain"), [("loop", 0.4), ("scans", 0.04), ("popular", 0.03)])
def test_the_default_beats_lru_where_there_is_something_to_learn(folder, workload, gain):
    path = traces.write(folder / "trace", traces.generate(workload, 12, 8, 80_000))
    result = report(path, *tokens(traces.CAPACITY))
    assert result["lru_hit_ratio"] + gain < result["hit_ratio"] <= result["optimal_hit_ratio"]


def test_a_sweep_ends_where_all_fits_and_is_drawn(folder):
    path = traces.write(folder / "trace", traces.generate("chat", 1, 8, 5000))
    points = report(path, "--svg", folder / "curve.svg")["points"]
    assert len(points) >= 9
    assert points[0]["hit_ratio"] < points[-1]["hit_ratio"] == points[-1]["optimal_hit_ratio"]
    picture = ElementTree.parse(folder / "curve.svg")
    lines = picture.findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [len(points)] * 3


def test_a_file_as_editors_save_it_reads_like_a_clean_one(folder):
    clean = traces.write(folder / "clean", traces.generate("chat", 1, 8, 500))
    messy = b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip()
    (folder / "messy").write_bytes(messy)
    assert replay(folder / "messy") == replay(clean)


@pytest.mark.parametrize(
    "record",
    [
        '{"input_length": 512, "hash_ids": [1',
        '{"input_length": 512}',
        '{"input_length": -1, "hash_ids": [1]}',
        '{"input_length": 512, "hash_ids": [1.5]}',
        '{"input_length": 512, "hash_ids": 1}',
        "[" * 100_000,
    ],
    ids=range(6),
)
def test_a_bad_record_is_named_by_its_line(folder, record):
    (folder / "trace").write_text('{"input_length": 512, "hash_ids": [1]}\n\n' + record)
    assert "line 3" in replay(folder / "trace", expect=2)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--capacity-tokens", "lots"], "3M"),
        (["--capacity-tokens", "0"], "3M"),
        (["--policy", "fifo"], "adaptive, lru or optimal"),
        (["--capacity", "1GiB"], "block_bytes"),
        (["--svg", "/absent/curve.svg"], "--svg"),
    ],
)
def test_a_bad_flag_gets_a_remedy(folder, words, said):
    assert said in replay(traces.write(folder / "trace", [[1], [1]]), *words, expect=2)


def test_a_recorded_trace_replays_to_the_hits_that_the_node_had(folder):
    layout = tiffin.kv.Layout("model", [tiffin.kv.Group("kv", [0], "uint8", [4096], 1)])
    pages = tiffin.kv.Pages(layout, [[memoryview(bytearray(256 * 4096)).cast("B", [256, 4096])]])
    requests, hits = list(traces.generate("chat", 1, 4, 2000)), 0
    with tiffin.open(memory="16MiB", record_trace=folder / "trace") as store:
        cache = tiffin.kv.Cache(store)
        for ids in requests:
            prompt, table = tiffin.kv.Prompt(layout, ids), [list(range(len(ids)))]
            hits += cache.load(prompt, pages, table)
            cache.save(prompt, pages, table)
    result = report(folder / "trace", "--capacity", "16MiB")
    assert (result["hit_bytes"], result["requests"]) == (hits * 4096, len(requests))


def test_a_trace_tells_nothing_of_keys(folder):
    for _ in range(2):
        with tiffin.open(memory="1MiB", record_trace=folder / "trace") as store:
            store.put("secret", b"value")
    first, second = map(json.loads, (folder / "trace").read_text().splitlines())
    assert set(first) == {"timestamp", "hash_ids", "block_bytes"}
    assert first["hash_ids"] != second["hash_ids"]


def test_a_trace_goes_on_after_a_kill_and_stops_at_its_size(folder):
    trace = folder / "trace"
    flags = ["--memory", "16MiB", "--record-trace", trace, "--record-trace-size", "64KiB"]
    with Node(folder / "socket", *flags) as node, tiffin.connect(node.address) as store:
        store.put("first", b"value")
        assert eventually(lambda: store.stats()["trace_requests"] == 1)
    trace.write_bytes(trace.read_bytes() + b'{"timestamp": 17')
    with Node(folder / "socket", *flags) as node, tiffin.connect(node.address) as store:
        store.put_many(list(map(str, range(5000))), [b"value"] * 5000)
        node.stop()
    assert 60_000 < trace.stat().st_size <= 65_536
    assert report(trace, "--bytes")["requests"] == len(trace.read_text().splitlines())


def test_a_file_that_is_no_trace_is_left_alone(folder):
    (folder / "notes").write_text("Buy rice.")
    with pytest.raises(tiffin.InvalidArgument, match="trace"):
        tiffin.open(memory="1MiB", record_trace=folder / "notes")
    assert (folder / "notes").read_text() == "Buy rice."


@pytest.mark.parametrize(("eviction", "least", "most"), [("adaptive", 150, 256), ("lru", 0, 0)])
def test_a_live_node_follows_its_policy_through_a_loop(eviction, least, most):
    with tiffin.open(memory="1MiB", eviction=eviction) as store:
        for _ in range(30):
            hits = 0
            for key in map(str, range(384)):
                if store.get(key) is None:
                    store.put(key, bytes(4096))
                else:
                    hits += 1
        assert least <= hits <= most
