"""Tests `tiffin bench serving` against a mock engine."""

import json
import socket
import subprocess
import threading
import time
from dataclasses import replace

import pytest

from mock_engine import BLOCK, MockEngine, is_warm_up, prompt_of
from processes import PROGRAM
from tiffin.bench.serving import report
from tiffin.bench.serving.__main__ import main
from tiffin.bench.serving.client import Outcome
from tiffin.bench.serving.phases import Phase

QUICK = ("--requests=6", "--turns=2", "--passage-tokens=100", "--output-tokens=5", "--settle=0")
# One at a time, so that a second turn comes after its first.
IN_ORDER = ("--rate=inf", "--concurrency=1")


@pytest.fixture
def bench(capsys):
    """Run the command, and return its exit status, stdout and stderr."""

    def run(*flags):
        return main(list(map(str, flags))), *capsys.readouterr()

    return run


@pytest.fixture
def measure(bench):
    """Run a measurement, and return each phase's figures and the whole report."""

    def run(engine, *flags, status=0):
        ended, output, messages = bench("--url", engine.url, "--json", *QUICK, *IN_ORDER, *flags)
        assert ended == status, messages
        whole = json.loads(output)
        return {row["phase"]: row for row in whole["figures"]}, whole

    return run


def measured_prompts(engine):
    return [prompt_of(body).split() for body in engine.bodies if not is_warm_up(body)]


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.parametrize("counts_hits", [True, False], ids=["by usage", "by metrics"])
def test_the_warm_phase_is_served_by_the_store_alone(measure, api, counts_hits):
    with MockEngine(counts_hits=counts_hits) as engine:
        phases, whole = measure(engine, "--api", api, "--extra", '{"ignore_eos": true}')
    lengths = [len(prompt) for prompt in measured_prompts(engine)[:6]]
    blocks = [length // BLOCK * BLOCK / sum(lengths) for length in lengths]
    hits = {name: (row["hit_ratio"], row["store_hit_ratio"]) for name, row in phases.items()}
    assert hits == {
        "cold": pytest.approx((sum(blocks[:3]), 0)),
        "warm": pytest.approx((sum(blocks), sum(blocks[3:]))),
        "uncached": (0, 0),
    }
    assert [row["agreed"] for row in phases.values()] == [6, 6, None]
    assert engine.resets == 3
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in engine.bodies)
    cold = whole["runs"][0]["phases"][0]
    assert phases["cold"]["prompt_tokens_per_second"] == sum(lengths) / cold["seconds"]
    assert {(one["text"][0], len(one["text"])) for one in cold["outcomes"]} == {("é", 5)}


def test_answers_from_a_corrupting_store_disagree(measure):
    with MockEngine(store_corrupts=True) as engine:
        phases, _ = measure(engine)
    assert [(row["agreed"], row["compared"]) for row in phases.values()] == [
        (6, 6),
        (0, 6),
        (None, 0),
    ]


def test_a_phase_with_hits_is_no_reference_but_another_engines_is(measure, bench, folder):
    with MockEngine(store_corrupts=True, honors_salt=False) as engine:
        phases, whole = measure(engine, "--name=bad", "--save", folder / "bad.json")
    assert phases["warm"]["agreed"] is None
    assert any("ignores cache_salt" in remark for remark in whole["remarks"])
    with MockEngine(has_store=False) as engine:
        measure(engine, "--name=plain", "--phases=uncached", "--save", folder / "plain.json")
        measure(engine, "--seed=1", "--save", folder / "seed.json")
        measure(engine, "--api=chat", "--save", folder / "api.json")
    _, output, _ = bench("--compare", folder / "bad.json", folder / "plain.json", "--json")
    assert [row["agreed"] for row in json.loads(output)["figures"]] == [6, 0, 0, None]
    for other in ("seed.json", "api.json"):
        status, _, message = bench("--compare", folder / "bad.json", folder / other)
        assert (status, "has other prompts" in message) == (2, True)


def test_what_an_engine_does_not_count_is_unknown(measure):
    with MockEngine(counts_hits=False, has_metrics=False) as engine:
        phases, whole = measure(engine)
    assert (phases["warm"]["hit_ratio"], phases["warm"]["store_hit_ratio"]) == (None, None)
    assert any("counts no hits" in remark for remark in whole["remarks"])


def test_a_store_that_is_not_cold_is_noticed(measure):
    with MockEngine() as engine:
        runs = [measure(engine, "--phases=cold", f"--seed={seed}")[1] for seed in (0, 0, 1)]
    assert ["cached already" in str(run["remarks"]) for run in runs] == [False, True, False]


def test_figures_follow_from_the_outcomes():
    done = [Outcome(0, n / 1000, 1, "a", 30, 0, 4) for n in (*range(199, 0, -1), 2100)]
    outcomes = [*done, Outcome(first_token=99, error="lost")]
    reference = [replace(done[0], text="b"), replace(done[1], error="lost"), *done[2:], done[0]]
    phases = [Phase("warm", 10, 1, 0.5, 0.25, outcomes), Phase("uncached", 10, 9, 0, 0, reference)]
    runs = [report.Run("a|b\x1b[2J", "model", "work", "", {}, phases)]
    _, _, _, _, row, _, _, *remarks = report.as_table(runs).splitlines()
    assert [remark.partition(", ")[2][:42] for remark in remarks] == [
        "warm: 1 failed: lost",
        "uncached: 1 failed: lost",
        "uncached: this client used 90% of a core, ",
    ]
    assert [cell.strip() for cell in row.strip("|").split(" | ")] == [
        *(r"a\|b\x1b[2J", "warm", "200", "1", "110.0", "100.0", "198.0"),
        *("20.00", "600", "80.0", "50.0%", "25.0%", "198 of 199"),
    ]


def test_requests_do_not_wait_for_answers_and_waits_count(measure):
    all_arrived = threading.Barrier(6, timeout=60)

    def answer_late(handler, body):
        handler.start_stream()
        handler.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        all_arrived.wait()
        handler.event({"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]})
        handler.chunk(b"")
        return True

    with MockEngine(intercept=answer_late) as engine:
        _, whole = measure(engine, "--phases=cold", "--rate=30", "--concurrency=6")
    outcomes = whole["runs"][0]["phases"][0]["outcomes"]
    assert all(0 <= one["sent"] < one["first_token"] <= one["ended"] for one in outcomes)
    # The first one's token came after the last one was due.
    last_due = float(whole["runs"][0]["workload"].split()[-2])
    assert outcomes[0]["first_token"] > last_due - 0.05 > 0

    with MockEngine(intercept=lambda *_: time.sleep(0.02)) as engine:
        _, whole = measure(engine, "--phases=cold")
    assert whole["runs"][0]["phases"][0]["outcomes"][-1]["first_token"] >= 6 * 0.02
    assert "--concurrency was reached" in whole["remarks"][0]


def streams(*pieces, ends=True):
    def fault(handler):
        handler.start_stream()
        handler.event({"choices": [{"text": "a"}]})
        for piece in pieces:
            (handler.chunk if isinstance(piece, bytes) else handler.event)(piece)
        handler.wfile.write(b"0\r\n\r\n" if ends else b"")

    return fault


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda h: h.answer(400, {"error": {"message": "too\nlong"}}), "HTTP 400: too long"),
        (lambda h: h.answer(502, "<b>\x1b[2Jdown"), "HTTP 502: <b>\x1b[2Jdown"),
        (lambda h: h.answer(307, "", Location=h.server.url + h.path), "HTTP 307"),
        (lambda h: h.answer(200, {"choices": [{"text": "a"}]}), "was not streamed"),
        (lambda h: None, "failed: RemoteDisconnected"),
        (lambda h: h.wfile.write(b"not HTTP\r\n"), "failed: BadStatusLine"),
        (streams(ends=False), "failed: IncompleteRead"),
        (streams(b"data: [DONE]\n\n"), "cut short"),
        (streams(b"data: {\xff\n\n"), "not in OpenAI's format"),
        (streams([1]), "not in OpenAI's format"),
        (streams({"choices": [{"text": 5}]}), "not in OpenAI's format"),
        (streams({"error": {"message": "out of memory"}}), "out of memory"),
        (streams({"choices": [{"finish_reason": "abort"}]}), "'abort'"),
    ],
)
def test_a_failed_request_is_counted_and_named_and_the_rest_go_on(measure, fault, message):
    def intercept(handler, body):
        if is_chosen := "note 2.1" in prompt_of(body) and "cache_salt" not in body:
            fault(handler)
            handler.close_connection = True
        return is_chosen

    with MockEngine(intercept=intercept) as engine:
        phases, whole = measure(engine, "--phases=cold,uncached", status=1)
    assert [phases["cold"][name] for name in ("completed", "failed", "compared")] == [5, 1, 5]
    assert "cold: 1 failed" in whole["remarks"][0]
    assert message in whole["remarks"][0]


def test_a_stream_that_never_ends_meets_the_timeout(measure):
    def drip(handler, body):
        handler.start_stream()
        while not handler.server.closing.wait(0.05):
            handler.chunk(b": still here\n\n")
        return True

    with MockEngine(intercept=drip) as engine:
        phases, whole = measure(engine, "--requests=1", "--phases=cold", "--timeout=2", status=1)
    assert (phases["cold"]["failed"], phases["cold"]["ttft_p99_ms"]) == (1, None)
    assert "within --timeout, 2 s" in whole["remarks"][0]


def test_finished_phases_outlive_the_engine(measure, folder):
    def lose_the_route(handler, body):
        handler.server.reset_route = None

    with MockEngine(intercept=lose_the_route) as engine:
        phases, whole = measure(engine, "--save", folder / "run.json", status=1)
    assert [(name, row["completed"]) for name, row in phases.items()] == [("cold", 6)]
    assert json.loads((folder / "run.json").read_text()) == whole


@pytest.mark.parametrize("route", ["/reset_prefix_cache", "/flush_cache"])
def test_a_drain_waits_for_a_busy_engine(measure, route):
    with MockEngine(reset_route=route, busy_resets=1) as engine:
        measure(engine, "--phases=cold")
    assert engine.resets == 1


def test_an_engine_that_cannot_be_reset(bench, measure, folder):
    with MockEngine(reset_route=None) as engine:
        status, _, message = bench("--url", engine.url, *QUICK)
        assert (status, "VLLM_SERVER_DEV_MODE=1" in message, engine.bodies) == (1, True, [])
        status, _, message = bench("--url", engine.url, *QUICK, "--drain-command=exit 3")
        assert (status, "exit status 3" in message) == (1, True)
        measure(engine, f"--drain-command=echo drained >> {folder}/log")
        assert (folder / "log").read_text().split() == ["drained"] * 3
        assert measure(engine, "--no-reset", "--seed=1")[0]["warm"]["store_hit_ratio"] == 0


def test_a_key_is_sent_and_never_shown(bench, measure, folder, monkeypatch):
    (folder / "key").write_bytes("\ufeffsesame\r\n".encode())
    monkeypatch.setenv("WRONG", "barley")
    with MockEngine(key="sesame") as engine:
        assert "sesame" not in str(measure(engine, "--key-file", folder / "key"))
        status, _, message = bench("--url", engine.url, *QUICK, "--key-variable=WRONG")
    assert (status, "--key-file" in message, "barley" in message) == (1, True, False)


def test_bad_input_is_refused_before_any_request(bench, folder):
    (folder / "other.json").write_text('{"format": 1, "runs": [{"name": 1}]}')
    with MockEngine() as engine:
        for flags, message in [
            (["--url", engine.url.removeprefix("http://")], "http://HOST:PORT"),
            (["--url", engine.url.replace("//", "//me:secret@")], "http://HOST:PORT"),
            (["--url", engine.url, "--save", folder / "absent" / "run.json"], "another --save"),
            (["--url", engine.url, "--save", folder], "another --save"),
            (["--url", engine.url, "--workload=imdb"], "name them in --data"),
            (["--url", engine.url, "--data", folder], "--data needs"),
            (["--url", engine.url, "--speed=2"], "--speed"),
            (["--url", engine.url, "--workload=rag", "--documents=2"], "--retrieved"),
            (["--url", engine.url, "--key-variable=TIFFIN_UNSET"], "export it"),
            (["--compare", folder / "other.json"], "not a saved run"),
        ]:
            status, output, stderr = bench(*flags)
            assert (status, output, message in stderr) == (2, "", True), stderr
    assert (engine.bodies, engine.resets) == ([], 0)


def test_an_engine_that_is_down(bench):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        status, _, message = bench(f"--url=http://127.0.0.1:{reserved.getsockname()[1]}", *QUICK)
    assert (status, "Connection refused" in message) == (1, True)


def test_the_command_prints_a_table():
    with MockEngine() as engine:
        flags = ["--url", f"{engine.url}/v1/", "--name=my engine", "--workload=rag", "--rate=inf"]
        output = subprocess.check_output([PROGRAM, "bench", "serving", *flags, *QUICK], text=True)
    (warm,) = (line for line in output.splitlines() if "| warm" in line)
    assert output.startswith("mock: rag, 6 requests")
    assert warm.startswith("| my engine |")
    assert warm.endswith("| 6 of 6 |")
