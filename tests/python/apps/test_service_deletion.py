"""Tests that a deletion removes a document's text and KV, or reports what remains."""

import contextlib

import pytest

import tiffin
from clusters import free_port
from processes import eventually
from services import service_of
from tiffin._document_request import parse_document_request

SECRET = "The vault's code is quince-7431."


def is_reused(service, documents):
    return service.ask(documents)["reused_tokens"] > 0


def is_on_disk(folder):
    """This finds KV too, because the fake engine's blocks and keys contain the text."""
    return any(SECRET.encode() in file.read_bytes() for file in (folder / "disk").iterdir())


def outcome(deleted):
    return deleted["text_removed"], deleted["kv_removed"]


def cluster_flags(cluster):
    return "--etcd", cluster.etcd.url, "--listen", f"127.0.0.1:{free_port()}", "--liveness", 2


@pytest.mark.parametrize("crashes", [False, True])
def test_the_blocks_of_every_prompt_with_the_document_are_removed(service, folder, crashes):
    secret, first, apart = map(service.add, (SECRET, "first", "apart"))
    prompts = [secret], [first, secret], [secret, first], [apart]
    assert [is_reused(service, prompt) for prompt in prompts * 2] == [False] * 4 + [True] * 4
    service.call("POST", "/drain").expect(200)
    assert is_on_disk(folder)
    if crashes:
        service.kill()
        service.start()
        assert is_reused(service, [secret])

    deleted = service.delete(secret)
    assert outcome(deleted) == (True, True)
    assert ["engine's own cache" in sentence for sentence in deleted["remains"]] == [True]
    assert not is_on_disk(folder)
    assert is_reused(service, [apart]) == (not crashes)
    service.kill()
    service.start()
    again = service.add(SECRET)
    assert not any(is_reused(service, prompt) for prompt in ([again], [first, again]))


def test_prompts_with_documents_set_skip_save(service, engine):
    service.ask([service.add(SECRET)])
    service.ask([])
    skips = [body["kv_transfer_params"].get("skip_save") for body in engine.completions]
    assert skips == [True, True, None]


def test_a_question_in_progress_stores_nothing(service, engine):
    document = service.add(SECRET)
    engine.unpaused.clear()
    with service.stream([document]) as events:
        next(events)
        assert outcome(service.delete(document)) == (True, False)
        engine.unpaused.set()
        assert list(events)[-1][0] == "done"
    with tiffin.connect(service.address) as store:
        assert store.stats()["objects"] == 0


def test_a_save_that_the_deletion_overtakes_is_undone(service, engine):
    document, deletions = service.add(SECRET), []
    engine.before_save = lambda: deletions.append(service.delete(document))
    service.ask([document])
    assert list(map(outcome, deletions)) == [(True, False)]
    with tiffin.connect(service.address) as store:
        assert store.stats()["objects"] == 0


def test_a_document_request_can_name_no_other_namespace():
    prefixes = {"namespace": "tiffin-documents", "epoch": "0" * 32}
    with pytest.raises(tiffin.InvalidArgument, match="tiffin-prompts/"):
        parse_document_request({"tiffin": {"prefixes": prefixes}}, 1)


def test_a_text_that_another_document_has_is_not_reported_as_removed(service):
    first, second = service.add(SECRET), service.add(SECRET)
    service.ask([first])
    deleted = service.delete(first)
    assert (outcome(deleted), "same text" in deleted["remains"][0]) == ((False, False), True)
    assert is_reused(service, [second])
    assert outcome(service.delete(second)) == (True, True)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_deleting_after_a_crash_lost_the_prefills_report(service, engine, is_repeated):
    engine.unpaused.clear()
    with service.open_request("POST", "/documents", {"text": SECRET}):
        # If the node died before the first token was sent, the engine would abandon the prefill.
        assert eventually(engine.has_paused.is_set)
        service.kill()
    service.start()
    engine.unpaused.set()
    (document,) = service.documents()
    with tiffin.connect(service.address) as store:
        kv, key = store.namespace("one first"), f"{SECRET}\n\n"
        assert eventually(lambda: kv.get(key))
        if is_repeated:
            service.ask([document], mode="fast")
        assert service.delete(document)["kv_removed"] == (kv.get(key) is None) == is_repeated


def test_blocks_on_another_node_are_removed_and_an_offline_node_is_reported(
    engine, folder, cluster
):
    (other_folder := folder / "other").mkdir()
    with contextlib.ExitStack() as nodes:
        service = nodes.enter_context(service_of(engine, folder, *cluster_flags(cluster)))
        flags = (*cluster_flags(cluster), "--documents", "others")
        other = nodes.enter_context(service_of(engine, other_folder, *flags))
        engine.address = other.address
        document, later = service.add(SECRET), service.add("later")
        assert [is_reused(service, [document]) for _ in range(2)] == [False, True]
        service.call("POST", "/drain").expect(200)
        assert is_on_disk(other_folder)
        assert outcome(service.delete(document)) == (True, True)
        assert not is_on_disk(other_folder)

        other.kill()
        assert eventually(lambda: len(service.call("GET", "/status").json["nodes"]) == 1)
        deleted = service.delete(later)
        assert (outcome(deleted), "is away" in deleted["remains"][0]) == ((False, False), True)


def test_hidden_pins_on_another_node_are_reported(engine, folder, cluster):
    cluster.add("--cluster", "earlier", disk="8MiB").put("key", b"value", tiffin.Pin.HARD)
    other = cluster.nodes[0]
    other.stop()
    other.flags = (*other.flags[2:], "--force-join", "hide")
    other.start()
    with service_of(engine, folder, *cluster_flags(cluster)) as service:
        deleted = service.delete(service.add(SECRET))
    assert outcome(deleted) == (False, False)
    assert "`tiffin hidden`" in deleted["remains"][0]
