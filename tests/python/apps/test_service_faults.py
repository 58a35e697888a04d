"""Tests the document service with bad input, and with an engine that fails."""

import base64
import concurrent.futures
import contextlib
import http.client
import json
import os
import subprocess
import time

import openapi_spec_validator
import pytest

import tiffin
from clusters import free_port
from faulty_engine import FaultyEngine
from processes import PROGRAM, ROOT, Node, eventually
from services import OPENAPI, RECORDS, Service, disk_flags, question, service_of


@pytest.fixture
def background():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool.submit


def test_the_description_is_valid_and_served(service):
    served = service.call("GET", "/openapi.json").expect(200)
    openapi_spec_validator.validate(served)
    assert served == OPENAPI
    assert "/openapi.json" in service.call("GET", "/nowhere").error_message(404)
    wrong = service.call("PUT", "/documents", b"x")
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST, GET")


@pytest.mark.parametrize(
    ("content", "status", "expected"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 415, "not text in UTF-8, from byte 0"),
        (b"text\0more", 415, "is binary"),
        ("no mark".encode("utf-16-le"), 415, "UTF-16 with a BOM"),
        ("café".encode("latin-1"), 415, "from byte 3"),
        ("odd".encode("utf-16") + b"x", 415, "not text in UTF-16"),
        ("wide".encode("utf-32"), 415, "is binary"),
        (b"", 400, "is empty"),
        (b"\xef\xbb\xbf \r\n", 400, "is empty"),
        (b"x" * 990, 413, "the model's length is 1000"),
        (b"x" * ((4 << 20) + 1), 413, "the limit is 4 MiB"),
        (b"x" * (20 << 20), 413, "larger than 10 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_and_leaves_nothing(service, content, status, expected):
    assert expected in service.upload(content).error_message(status)
    assert service.documents() == []


def test_bad_requests_name_their_mistake(service):
    def error_of(path, body, headers=None, status=400):
        return service.call("POST", path, body, headers).error_message(status)

    assert "not a JSON object" in error_of("/documents", b"plain words")
    assert "not a JSON object" in error_of("/documents", b"[" * 500_000 + b"]" * 500_000)
    assert "'text' is not" in error_of("/documents", b'{"text":%b}' % (b"[" * 10**5 + b"]" * 10**5))
    assert "'text' is missing" in error_of("/documents", {"title": "t"})
    assert "unknown member 'body'" in error_of("/documents", {"body": "t"})
    assert "shorten it" in error_of("/documents", {"title": "t" * 1025, "text": "t"})
    assert "is binary" in error_of("/documents", {"text": "\0"}, status=415)
    assert "compressed" in error_of("/documents", b"x", {"Content-Encoding": "gzip"}, 415)
    assert "10 MiB" in error_of("/documents", iter([b"x" * (1 << 20)] * 11), status=413)
    form = {"Content-Type": "multipart/form-data; boundary=edge"}
    cut_short = b'--edge\r\nContent-Disposition: form-data; name="file"\r\n\r\nthe first half'
    assert "form is malformed" in error_of("/documents", cut_short, form)
    for fields, expected in [
        ({"doc_ids": "one"}, "'doc_ids' is not valid"),
        ({"doc_ids": ["id"] * 1025}, "up to 1,024"),
        ({"task": " "}, "the task is empty"),
        ({"mode": "quick"}, "'exact', 'repair' or 'fast'"),
        ({"mode": "repair", "share": 1.5}, "from 0 to 1"),
        ({"share": 0.5}, "'repair' alone"),
        ({"use_kv_cache": "no"}, "true or false"),
        ({"gen_params": {"max_tokens": 0}}, "a whole number from 1"),
        ({"gen_params": {"prompt": "other"}}, "unknown member 'prompt'"),
    ]:
        assert expected in error_of("/infer", {**question([]), **fields})
    assert "limit of up to 1000" in service.call("GET", "/documents?limit=-1").error_message(400)
    assert service.documents() == []


def test_a_form_is_read_wherever_its_parts_are_cut(service):
    part = '--edge\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    form = {"Content-Type": "multipart/form-data; boundary=edge"}
    # The title crosses the end of the parser's buffer, byte by byte.
    for size in range(65_400, 65_550):
        body = part.format("file", "x" + " " * size) + part.format("title", "late") + "--edge--"
        added = service.call("POST", "/documents", body.encode(), form).expect(201)
        assert (added["title"], added["bytes"]) == ("late", size + 1)


def test_an_unknown_id(service):
    known = service.add("known")
    for method in ("GET", "DELETE"):
        assert "'nothing\\x0a'" in service.call(method, "/documents/nothing%0A").error_message(404)
    assert "'nothing'" in service.infer([known, {"id": "nothing"}], stream=True).error_message(404)
    assert service.documents() == [known]


def test_a_prompt_beyond_the_length_of_the_model(service, engine):
    document = service.add("x" * 400)
    assert "length is 1000" in service.infer([document] * 3).error_message(400)
    assert "the answer 100," in service.infer([document] * 2, max_tokens=100).error_message(400)
    answer = service.ask([document] * 2, max_tokens=None)
    assert engine.completions[-1]["max_tokens"] == 1000 - answer["prompt_tokens"]


def test_listing_by_pages(service):
    added = [service.add(f"text {number}") for number in range(5)]
    page = service.call("GET", "/documents?offset=1&limit=3").expect(200)
    assert page == {"documents": added[1:4], "total": 5}


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [
        ({"system", "user"}, "(system)Be brief.(end)(user)one\n\ntwo\n\nWhy?(end)"),
        ({"user"}, "(user)Be brief.\n\none\n\ntwo\n\nWhy?(end)"),
        (set(), "Be brief.\n\none\n\ntwo\n\nWhy?\n\nAnswer:"),
    ],
)
def test_templates_that_lack_a_role(engine, folder, roles, prompt):
    engine.roles = roles
    with service_of(engine, folder, "--system-prompt", "Be brief.") as service:
        service.ask([service.add("one\n", "title"), service.add("two")], task="Why?")
    assert bytes(engine.completions[-1]["prompt"]).decode() == prompt


def test_an_engine_that_is_down_loses_nothing(folder):
    port = free_port()
    with Service(folder, "--engine", f"http://127.0.0.1:{port}") as service:
        with FaultyEngine(port, service.address):
            document = service.add("kept")
        assert "cannot reach the engine" in service.upload(b"refused").error_message(503)
        assert "start it" in service.infer([document], stream=True).error_message(503)
        assert service.call("GET", "/health").expect(503)["status"] == "engine_down"
        assert service.documents() == [document]
        with FaultyEngine(port, service.address):
            assert service.ask([document], mode="fast")["reused_tokens"] == document["tokens"]
            assert service.call("GET", "/health").expect(200)["model"]["name"] == "one"


def test_no_engine_and_no_disk_are_reported(folder):
    with Service(folder) as service:
        assert "--engine URL" in service.upload(b"text").error_message(503)
        health = service.call("GET", "/health").expect(200)
        assert (health["model"], health["durable"]) == (None, False)
        assert service.call("POST", "/drain").expect(200) == {"durable": False}


@pytest.mark.parametrize(
    ("failure", "status", "expected"),
    [
        ((400, {"error": {"message": "no such seed"}}), 400, "no such seed"),
        ((500, b"<h1>\xff</h1>"), 502, "500: <h1>\\xff</h1>"),
        ((503, {"error": {"message": "asleep"}}), 503, "asleep"),
        ((200, b"data: {}\n\n"), 502, "not in vLLM's format"),
        ((200, b'data: {"error": {"message": "late", "code": 500}}\n\n'), 502, "late"),
        ((200, b""), 502, "broke off"),
    ],
)
def test_an_engine_that_fails(service, engine, failure, status, expected):
    engine.failure = failure
    document = service.add("kept without KV")
    assert not document["cached"]
    assert expected in document["fallback"]
    assert expected in service.infer([document], stream=True).error_message(status)
    engine.failure = None
    assert service.ask([document], mode="fast")["documents"][0]["refilled"]


def test_a_truncated_answer_is_an_error(service, engine):
    engine.truncates = True
    assert "broke off" in service.infer([]).error_message(502)
    with service.stream([], max_tokens=2) as events:
        assert [name for name, _ in events] == ["token", "token", "error"]


def test_a_silent_engine_times_out(engine, folder):
    with service_of(engine, folder, "--engine-timeout", 1) as service:
        engine.unpaused.clear()
        assert "silent for 1 s" in service.infer([]).error_message(504)


def test_an_engine_without_the_connector_is_named(service, engine):
    document = service.add("text")
    engine.address = None
    answer = service.ask([document], mode="fast", max_tokens=2)
    assert (answer["text"], answer["mode"], answer["reused_tokens"]) == ("0 1 ", "exact", 0)
    assert "does not run Tiffin's connector" in answer["fallback"]


def test_a_model_whose_kv_cannot_move_is_not_prefilled_repeatedly(service, engine):
    engine.cannot_store = "it has no RoPE"
    document = service.add("text")
    assert (document["cached"], document["fallback"]) == (False, "it has no RoPE")
    service.ask([document], mode="fast")
    assert engine.prefill_count() == 1


@pytest.mark.parametrize("change", ["model", "weights"])
def test_kv_follows_the_model(service, engine, change):
    document = service.add("text")
    setattr(engine, change, "other")
    if change == "weights":  # The service detects new weights only through a miss.
        assert service.ask([document], mode="fast")["reused_tokens"] == 0
    twice = service.ask([document] * 2, mode="fast")
    assert [entry["refilled"] for entry in twice["documents"]] == [True, True]
    assert twice["reused_tokens"] == 0
    assert service.ask([document], mode="fast")["reused_tokens"] == document["tokens"]
    service.call("DELETE", f"/documents/{document['id']}").expect(200)
    with tiffin.connect(service.address) as store:
        assert store.stats()["objects"] == 0


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_a_tokenizer_and_a_template_may_change_behind_the_same_name(service, engine, mode):
    def prompt():
        answer = service.ask([document], task="Why?", mode=mode)
        return bytes(engine.completions[-1]["prompt"]).decode(), answer["documents"][0]["refilled"]

    document = service.add("quiz")
    assert prompt()[0].endswith("(user)quiz\n\nWhy?(end)")
    engine.token_overrides = {ord("q"): ord("Q")}  # Only the document has this letter.
    text, is_refilled = prompt()
    assert (text.endswith("(user)Quiz\n\nWhy?(end)"), is_refilled) == (True, mode == "fast")
    engine.turn_end = "(stop)"
    assert prompt()[0].endswith("(stop)(user)Quiz\n\nWhy?(stop)")
    assert service.delete(document)["kv_removed"]
    with tiffin.connect(service.address) as store:
        assert store.stats()["objects"] == 0


def test_documents_are_kept_without_a_disk_flag(engine, folder):
    port = free_port()
    flags = ("--memory", "16MiB", "--http", f"127.0.0.1:{port}")
    flags += ("--engine", f"127.0.0.1:{engine.server_port}")
    with Node(folder / "socket", *flags, env={**os.environ, "XDG_DATA_HOME": str(folder)}):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.closing(connection):
            connection.request("POST", "/documents", b'{"text": "kept"}')
            document = json.load(connection.getresponse())
    disk = ("--disk", folder / "tiffin/documents", "--disk-size", "2GiB")
    with service_of(engine, folder, *disk) as service:
        assert (document["durable"], service.documents()) == (True, [document])


@pytest.mark.parametrize("version", [1, 2])
def test_records_of_every_format_open_whole(service, engine, version):
    records = json.loads((ROOT / f"tests/fixtures/service-records-{version}.json").read_text())
    with tiffin.connect(service.address) as store:
        for key, record in records.items():
            value = record["header"].encode() + b"\n" + base64.b64decode(record["payload"])
            store.namespace(RECORDS).put(key, value, pin=tiffin.Pin.HARD)
        store.namespace("one first").put_many(["Naïve tiffins\n\n", "second\n\n"], [b"kv"] * 2)
    service.stop()
    service.start()
    first, second = documents = service.documents()
    assert [(d["title"], d["cached"]) for d in documents] == [("Café", True), ("Second", True)]
    assert service.call("GET", f"/documents/{first['id']}").json["text"] == "Naïve tiffins\n"
    assert service.ask(documents, mode="fast")["reused_tokens"] == len(
        "Naïve tiffins\n\nsecond\n\n"
    )
    assert engine.prefill_count() == 0

    # Blocks from questions under format 1 cannot be found, even once the text has a new id.
    again = service.add("second")
    service.delete(second)
    service.kill()
    service.start()
    for deleted in map(service.delete, (first, again)):
        assert (deleted["text_removed"], deleted["kv_removed"]) == (True, version == 2)
        assert ("earlier release" in deleted["remains"][0]) == (version == 1)
    assert service.records() == []


def test_equal_texts_that_arrive_together_are_prefilled_once(service, engine, background):
    engine.unpaused.clear()
    uploads = [background(service.add, "same") for _ in range(3)]
    assert eventually(lambda: len(service.documents()) == 3)
    drain = background(service.call, "POST", "/drain")
    assert not concurrent.futures.wait([drain], timeout=0.3).done
    engine.unpaused.set()
    drain.result().expect(200)
    assert [document["cached"] for document in service.documents()] == [True] * 3
    assert all(upload.result()["cached"] for upload in uploads)
    assert engine.prefill_count() == 1


def test_a_document_that_is_deleted_during_its_prefill_leaves_nothing(service, engine, background):
    engine.unpaused.clear()
    upload = background(service.add, "short-lived")
    assert eventually(engine.prefill_count)
    deleted = service.delete(service.documents()[0])
    assert (deleted["kv_removed"], "still uses" in deleted["remains"][0]) == (False, True)
    engine.unpaused.set()
    assert not upload.result()["cached"]
    with tiffin.connect(service.address) as store:
        assert store.stats()["objects"] == 0


def test_a_client_disconnect_reaches_the_engine(service, engine):
    engine.sends_heartbeats = True
    engine.unpaused.clear()
    with service.stream([]) as events:
        assert next(events) == ("token", {"text": "0 "})
    assert eventually(lambda: engine.disconnects == 1)
    assert eventually(lambda: service.call("GET", "/health").json["running"] == 0)


def test_requests_beyond_the_limit_are_rejected(service, engine):
    engine.unpaused.clear()
    with contextlib.ExitStack() as streams:
        for _ in range(64):
            streams.enter_context(service.stream([]))
        assert "try again later" in service.infer([]).error_message(429)
        assert service.call("GET", "/health").expect(200)["running"] == 64


def test_sigterm_ends_a_stream_and_an_unfinished_request(service, engine):
    engine.unpaused.clear()
    unfinished = service.open_request("POST", "/documents", b"{", {"Content-Length": "100"})
    with unfinished, service.stream([]) as events:
        next(events)
        began = time.monotonic()
        service.stop()
        assert time.monotonic() - began < 5
        ((name, data),) = events
    assert (name, data["error"]["code"]) == ("error", 503)


def test_a_crash_during_a_prefill_keeps_the_document(engine, folder):
    with service_of(engine, folder, *disk_flags(folder)) as service:
        engine.unpaused.clear()
        with service.open_request("POST", "/documents", {"text": "half done"}):
            assert eventually(engine.prefill_count)
            service.kill()
        engine.unpaused.set()
        service.start()
        (document,) = service.documents()
        assert (document["cached"], document["tokens"]) == (False, None)
        assert service.ask([document], mode="fast")["documents"][0]["refilled"]


def test_a_start_finishes_deletions_and_skips_corrupt_records(engine, folder):
    with service_of(engine, folder, *disk_flags(folder), stderr=subprocess.PIPE) as service:
        kept, deleted = service.add("kept"), service.add("deleted")
        with tiffin.connect(service.address) as store:
            records = store.namespace(RECORDS)
            records.remove(f"document/{deleted['id']}")
            records.put("document/junk\x1b", b'{"format": 1}\n')
        service.stop()
        service.process.stderr.close()
        service.start()
        assert service.documents() == [kept]
        with tiffin.connect(service.address) as store:
            assert store.namespace("one first").exists_many(["deleted\n\n"]) == [False]
        service.stop()
        assert "corrupt record 'document/junk\\x1b'" in service.process.communicate()[1]


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_member_of_a_cluster_keeps_its_documents(engine, folder, cluster, is_removed):
    (other,) = cluster.start(1)
    flags = ("--etcd", cluster.etcd.url, "--listen", f"127.0.0.1:{free_port()}", "--liveness", 2)
    with service_of(engine, folder, *disk_flags(folder), *flags) as service:
        documents = [service.add(f"text {number}") for number in range(4)]
        service.kill()
        if is_removed:
            assert eventually(lambda: len(other.nodes()) == 1)
        service.start()
        assert service.documents() == documents
        assert service.ask(documents, mode="fast")["reused_tokens"] == 4 * documents[0]["tokens"]


def test_documents_survive_pressure_on_memory_and_disk(engine, folder):
    with service_of(engine, folder, *disk_flags(folder, "2MiB"), memory="8MiB") as service:
        first = service.add("before")
        with tiffin.connect(service.address) as store:
            for number in range(100):
                store.put(f"filler {number}", os.urandom(200_000))
            store.put("too large for the disk", os.urandom(3 << 20))
        second = service.add("after")
        service.kill()
        service.start()
        texts = [service.call("GET", f"/documents/{d['id']}").json["text"] for d in (first, second)]
        assert texts == ["before", "after"]


def test_a_document_that_cannot_be_made_durable_is_refused(engine, folder):
    with service_of(engine, folder, *disk_flags(folder), "--disk-write-budget", 1) as service:
        assert "the store failed" in service.upload(b"text").error_message(507)
        assert service.documents() == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--http 0.0.0.0:0", "in clear; give --http-cert"),
        ("--http 0.0.0.0:0 --http-no-token", "in clear; give --http-cert"),
        ("--http 127.0.0.1:0 --http-no-token --http-token-file secret", "not both"),
        ("--http 127.0.0.1:0 --token-file secret --http-token-file secret", "also the cluster's"),
        ("--http 127.0.0.1:0 --http-plaintext --http-no-token --listen 0.0.0.0:0", "--token-file"),
        ("--http 127.0.0.1:0 --engine https://127.0.0.1 --engine-ca absent", "cannot read"),
        ("--http 8080", "is not HOST:PORT"),
        ("--http 127.0.0.1:0 --http-cert secret", "together"),
        ("--http 127.0.0.1:0 --http-cert absent --http-key secret", "cannot read 'absent'"),
        ("--http 127.0.0.1:0 --http-cert secret --http-key secret", "TLS cannot start"),
        ("--http 127.0.0.1:0 --engine ftp://127.0.0.1", "is not valid"),
        ("--http 127.0.0.1:0 --engine engine.invalid", "in clear"),
        ("--http 127.0.0.1:0 --engine-timeout 0", "give 1 to 86400"),
        ("--engine 127.0.0.1:1", "requires --http"),
    ],
)
def test_flags_that_are_refused(folder, flags, expected):
    (folder / "secret").write_text("secret")
    command = [PROGRAM, "serve", "--socket", "socket", "--memory", "1MiB", *flags.split()]
    command += disk_flags(folder)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=30)
    assert done.returncode == 2
    assert expected in done.stderr
