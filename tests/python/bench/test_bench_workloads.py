"""Tests the requests that `tiffin bench serving` generates from its settings and from files."""

import itertools
import json
import statistics
from collections import Counter
from dataclasses import replace

import pytest

import tiffin
from tiffin.bench.serving import workloads

SETTINGS = workloads.Settings(
    workload="chat",
    data=None,
    requests=12,
    rate=None,
    speed=None,
    seed=0,
    output_tokens=None,
    max_input_tokens=workloads.MAX_TOKENS,
    passage_tokens=40,
    turns=3,
    documents=20,
    retrieved=3,
    block_tokens=None,
)
WITH_LENGTHS = [
    {"timestamp": 3000, "input_length": 600, "output_length": 0, "hash_ids": [0, 3]},
    {"timestamp": 1000, "input_length": 1030, "output_length": 7, "hash_ids": [0, 1, 2]},
]
FROM_A_NODE = [
    {"timestamp": 1798315200000, "hash_ids": [2**53 - 1, 5, 6], "block_bytes": 16384},
    {"timestamp": 1798315200250, "hash_ids": [2**53 - 1, 2**53 - 2], "block_bytes": 16384},
]
LONGBENCH = [
    {"context": "Zoë keeps\u2028the light.", "input": "Who does?", "answers": ["Zoë"]},
    {"context": "A long report.", "input": ""},
]
CHOICES = {f"choice_{letter}": letter.lower() for letter in "ABCD"}


def plan(**settings):
    return workloads.plan(replace(SETTINGS, **settings))


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def prompts(**settings):
    return sorted(request.turns[0].removeprefix("Text 0:\n") for request in plan(**settings))


def shared_words(first, second):
    pairs = zip(first.turns[0].split(), second.turns[0].split(), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


@pytest.mark.parametrize("workload", ["chat", "rag"])
def test_the_seed_fixes_prompts_and_times(workload):
    first, again, other = (plan(workload=workload, seed=seed) for seed in (0, 0, 1))
    assert first == again
    assert max(shared_words(*pair) for pair in itertools.product(first, other)) < 4


def test_arrivals_are_poisson_at_the_rate():
    times = [request.due for request in plan(requests=2000, turns=1, passage_tokens=1, rate=50)]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.02] * 2, rel=0.1)


def test_each_turn_of_a_chat_extends_the_one_before():
    requests = plan()
    assert [len(request.turns) for request in requests] == [1] * 4 + [3] * 4 + [5] * 4
    assert all(requests[n + 4].turns[:-2] == requests[n].turns for n in range(8))
    assert len({request.turns[0] for request in requests}) == 4


def test_rag_draws_popular_documents_more_often_and_in_any_order():
    drawn = [request.turns[0].splitlines()[:-1] for request in plan(workload="rag", requests=300)]
    counts = sorted(Counter(itertools.chain(*drawn)).values())
    assert {len(set(documents)) for documents in drawn} == {3}
    assert len(counts) == 20
    assert counts[-1] > 5 * counts[0]
    assert len({tuple(documents) for documents in drawn}) > len(set(map(frozenset, drawn)))


def test_a_trace_keeps_its_times_lengths_and_shared_prefixes(folder):
    path = saved(folder / "trace.jsonl", lines(WITH_LENGTHS))
    first, second = plan(workload="trace", data=path, speed=4)
    assert (first.due, second.due) == (0, 0.5)
    assert (first.output_tokens, second.output_tokens) == (7, 1)
    assert [len(request.turns[0].split()) for request in (first, second)] == [1030, 600]
    assert shared_words(first, second) == 512
    (short,) = plan(workload="trace", data=path, requests=1, max_input_tokens=520, output_tokens=3)
    assert (short.turns[0].split(), short.output_tokens) == (first.turns[0].split()[:520], 3)


def test_a_nodes_trace_needs_the_size_of_a_block(folder):
    path = saved(folder / "trace.jsonl", lines(FROM_A_NODE))
    with pytest.raises(tiffin.InvalidArgument, match=r"line 1: .* give --block-tokens"):
        plan(workload="trace", data=path)
    first, second = plan(workload="trace", data=path, block_tokens=16)
    assert (first.due, second.due) == (0, 0.25)
    assert [len(request.turns[0].split()) for request in (first, second)] == [48, 32]
    assert shared_words(first, second) == 16


def test_a_trace_in_unix_seconds_is_not_taken_for_milliseconds(folder):
    records = [WITH_LENGTHS[0] | {"timestamp": 1798315200 + late} for late in (0, 2.5)]
    path = saved(folder / "trace.jsonl", lines(records))
    with pytest.raises(tiffin.InvalidArgument, match=r"line 1: .* Unix seconds"):
        plan(workload="trace", data=path)
    assert plan(workload="trace", data=path, speed=0.001)[1].due == pytest.approx(2.5)


def test_both_versions_of_longbench(folder):
    saved(folder / "qasper.jsonl", lines(LONGBENCH))
    saved(folder / "data.json", json.dumps([{"context": "Text.", "question": "Which?", **CHOICES}]))
    saved(folder / "._qasper.jsonl", b"\0\5\26\7")
    assert prompts(workload="longbench", data=folder) == [
        "A long report.\n\nSummarise this, or if it is code, continue it.",
        "Text.\n\nWhich?\n(A) a\n(B) b\n(C) c\n(D) d",
        "Zoë keeps\u2028the light.\n\nWho does?",
    ]
    assert prompts(workload="longbench", data=folder, max_input_tokens=1)[2] == "Zo\n\nWho does?"


def test_every_form_of_imdb_gives_the_same_prompts(folder):
    reviews = ['Fine, "mostly".\nSee it.', "Dull."]
    saved(folder / "acl" / "test" / "pos" / "0_9.txt", reviews[0])
    saved(folder / "acl" / "train" / "neg" / "1_2.txt", reviews[1])
    saved(folder / "acl" / "train" / "urls_neg.txt", "not a review")
    saved(folder / "csv" / "a.CSV", 'Review,sentiment\n"Fine, ""mostly"".\nSee it.",1\nDull.,0\n')
    saved(folder / "hub" / "a.jsonl", lines({"text": review} for review in reviews))
    for form, mark in {"semicolons": ";", "tabs": "\t"}.items():
        rows = f'\ufeff\nreview{mark}label\n"Fine, ""mostly"".\nSee it."{mark}1\nDull.{mark}0\n'
        saved(folder / form / "a.csv", rows)
    for form in ("acl", "csv", "hub", "semicolons", "tabs"):
        found = prompts(workload="imdb", data=folder / form)
        assert [prompt.partition("\n\n")[0] for prompt in found] == sorted(reviews)


@pytest.mark.parametrize(
    ("workload", "name", "text"),
    [
        ("trace", "a.jsonl", lines(WITH_LENGTHS)),
        ("longbench", "a.jsonl", lines(LONGBENCH)),
        ("longbench", "a.json", json.dumps(LONGBENCH, indent=1)),
        ("imdb", "a.csv", "review,sentiment\nFine.,positive\nDull.,negative\n"),
    ],
)
def test_a_file_reads_the_same_with_a_bom_crlf_and_blank_lines(folder, workload, name, text):
    clean = plan(workload=workload, data=saved(folder / name, text))
    untidy = "\ufeff\r\n" + text.replace("\n", "\r\n \r\n")
    assert plan(workload=workload, data=saved(folder / name, untidy)) == clean
    assert len(clean) == 2


def traced(**fields):
    return lines(WITH_LENGTHS) + "\n" + lines([WITH_LENGTHS[0] | fields])


@pytest.mark.parametrize(
    ("workload", "name", "text", "message"),
    [
        ("trace", "a.jsonl", traced()[:-9], "a.jsonl, line 4: bad JSON"),
        ("trace", "a.jsonl", traced(timestamp="noon"), "line 4: timestamp is 'noon'"),
        ("trace", "a.jsonl", traced(timestamp=float("nan")), "line 4: timestamp is nan"),
        ("trace", "a.jsonl", traced(timestamp=1798315200000), "last a week"),
        ("trace", "a.jsonl", traced(hash_ids=[1, "2"]), "line 4: hash_ids is"),
        ("trace", "a.jsonl", traced(input_length=-1), "line 4: input_length is -1"),
        ("trace", "a.jsonl", traced(input_length=32), "line 4: 32 tokens do not make 2 blocks"),
        ("trace", "a.jsonl", "\n[1]\n", "line 2: this is not a JSON object"),
        ("trace", "a.jsonl", "\n", "has no records"),
        ("longbench", "a.jsonl", lines([*LONGBENCH, {"input": ""}]), "line 3: context is missing"),
        ("longbench", "a.jsonl", b'\n{"context": "Zo\xeb"}', "line 2: this is not UTF-8"),
        ("longbench", "a.json", lines(LONGBENCH), "line 2: bad JSON .* named .jsonl"),
        ("longbench", "a.zip", "", "has nothing to read"),
        ("imdb", "a.csv", 'review,label\n"a\nb",1\nGood, mostly,1\n', "line 4: the header has 2"),
        ("imdb", "a.csv", 'review,label\n"Good,1\nDull,0\n', "line 2: bad CSV"),
        ("imdb", "a.csv", "review,label\n ,1\n", "line 2: the review is empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named(folder, workload, name, text, message):
    with pytest.raises(tiffin.InvalidArgument, match=message):
        plan(workload=workload, data=saved(folder / name, text))
