"""Tests tiffin.samples when nodes stop, writers die, and processes are interrupted or forked."""

import signal

import numpy as np
import pytest

import tiffin
from processes import eventually, python_process, run_python
from tiffin import samples

PRELUDE = """
    import numpy as np
    from tiffin import samples
    store = tiffin.connect(sys.argv[1])
    filled = lambda number, size=64: {"data": np.full(size, number, np.uint8)}
"""


def filled(number):
    return {"data": np.full(64, number, np.uint8)}


def reader_of(store, **options):
    return samples.Reader(store, framework="numpy", **options)


def put(store, key, number):
    with samples.Writer(store) as writer:
        writer.put(key, filled(number))


def stop_the_node_before_the_next_commit(node, store, monkeypatch):
    """Splits the next put into a reserve and a commit, and pauses the node between them."""

    def submit(keys, values, pin, _replicas, timeout):
        monkeypatch.undo()
        value = b"".join(map(bytes, values[0]))
        reservation = store.reserve(keys[0], len(value), pin)
        reservation.data[:] = value
        node.pause()

        class Job:
            def result(self):
                return [reservation.commit(timeout)]

        return Job()

    monkeypatch.setattr(store, "submit_put_many", submit)


@pytest.fixture
def short_timeout_store(node):
    with tiffin.connect(node.address, timeout=1) as store:
        yield store


def test_a_put_that_takes_effect_after_its_timeout_is_undone(
    node, short_timeout_store, monkeypatch
):
    stop_the_node_before_the_next_commit(node, short_timeout_store, monkeypatch)
    with samples.Writer(short_timeout_store, timeout=0.2) as writer:
        with pytest.raises(tiffin.Timeout, match="'key' was not stored"):
            writer.put("key", filled(1)).result()
        assert writer.unremoved == [b"key"]
        with pytest.raises(tiffin.Unavailable, match="still being undone"):
            writer.put("key", filled(2))
        node.resume()
        assert eventually(lambda: writer.unremoved == [])
    stats = short_timeout_store.stats()
    assert (stats["puts"], stats["objects"], stats["memory_used_bytes"]) == (1, 0, 0)


def test_a_failed_put_keeps_an_earlier_sample_under_its_key(node, short_timeout_store):
    put(short_timeout_store, "key", 1)
    node.pause()
    with samples.Writer(short_timeout_store, timeout=0.2) as writer:
        with pytest.raises(tiffin.Timeout):
            writer.put("key", filled(2)).result()
        node.resume()
        assert eventually(lambda: writer.unremoved == [])
    assert reader_of(short_timeout_store).take("key", timeout=0)["data"][0] == 1


def test_a_writer_reports_a_dead_node_and_continues_after_its_restart(node, short_timeout_store):
    with samples.Writer(short_timeout_store) as writer:
        node.kill()
        writer.put("lost", filled(1))
        with pytest.raises(tiffin.Unavailable, match="'lost' was not stored"):
            writer.flush()
        node.start()
        writer.put("lost", filled(2))
    assert reader_of(short_timeout_store).take("lost")["data"][0] == 2
    assert writer.unremoved == []


def test_a_put_whose_replica_is_unresponsive_leaves_nothing(cluster):
    ours, theirs = cluster.start(2, "--liveness", 60)
    cluster.nodes[1].pause()
    with samples.Writer(tiffin.connect(ours.address, 1), timeout=0.5, replicas=2) as writer:
        with pytest.raises((tiffin.Unavailable, tiffin.Timeout)):
            writer.put("key", filled(1)).result()
        cluster.nodes[1].resume()
        assert eventually(lambda: writer.unremoved == [])
    assert eventually(lambda: cluster.counts("memory_used_bytes") == [0, 0])
    assert not theirs.exists("key")


def test_a_take_returns_its_sample_though_the_node_has_stopped(node, short_timeout_store):
    put(short_timeout_store, "key", 1)
    node.pause()
    with reader_of(short_timeout_store) as reader:
        assert reader.take("key")["data"][0] == 1
        assert reader.unremoved == [b"key"]
        with pytest.raises(tiffin.Timeout, match="still being removed"):
            reader.take("key", timeout=0)
        node.resume()
    assert (reader.unremoved, short_timeout_store.keys()) == ([], [])


@pytest.mark.parametrize(("failures", "left"), [(2, []), (3, [b"key"])])
def test_a_removal_is_tried_a_bounded_number_of_times(store, monkeypatch, caplog, failures, left):
    calls, remove = [], store.remove

    def unreliable(key, force):
        calls.append(force)
        if len(calls) <= failures:
            raise tiffin.Unavailable("no node")
        return remove(key, force)

    put(store, "key", 1)
    monkeypatch.setattr(store, "remove", unreliable)
    with reader_of(store, remove_attempts=3) as reader:
        assert reader.take("key")["data"][0] == 1
    assert calls == [True] * 3
    assert reader.unremoved == store.keys() == left
    assert ("may still be stored" in caplog.text) == bool(left)


def test_a_killed_writer_leaves_only_whole_samples_in_order(node):
    script = """
    writer = samples.Writer(store)
    print("writing", flush=True)
    for number in range(10**9):
        part = filled(number % 256, 1 << 20)["data"]
        writer.put(str(number), {"first": part, "second": part, "third": part})
    """
    store = tiffin.connect(node.address)
    reader = reader_of(store)

    def check(number):
        sample = reader.take(str(number))
        assert [(part == number).sum() for part in sample.values()] == [1 << 20] * 3

    for taken in (1, 8, 30):
        with python_process(PRELUDE + script, node.address) as writer:
            for number in range(taken):
                check(number)
        assert writer.returncode == -signal.SIGKILL
        assert eventually(lambda: store.stats()["clients"] == 1)
        for number in range(taken, taken + len(store.keys())):
            check(number)
        assert eventually(lambda: store.stats()["memory_used_bytes"] == 0)


@pytest.mark.parametrize("call", ["writer.put('b', filled(2))", "writer.flush()", "writer.close()"])
def test_ctrl_c_aborts_a_waiting_writer(node, call):
    script = f"""
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    store.put("plug", bytes(64 << 20), tiffin.Pin.HARD)
    try:
        with samples.Writer(store, max_pending=1, timeout=3600) as writer:
            waiting = writer.put("a", filled(1))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            {call}
    except KeyboardInterrupt:
        store.remove("plug")
        print(waiting.done(), writer.pending, store.keys())
    """
    assert run_python(PRELUDE + script, node.address) == "True 0 []"


def test_ctrl_c_during_a_take_loses_no_sample(node):
    script = """
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    store = tiffin.connect(sys.argv[1], timeout=3600)
    reader = samples.Reader(store, framework="numpy", timeout=3600)
    print("connected", flush=True)
    input()
    for key in ("absent", "key"):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            reader.take(key)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    input()
    reader.close()
    print(store.keys(), reader.take("key", timeout=0)["data"][0], flush=True)
    """
    put(tiffin.connect(node.address), "key", 7)
    with python_process(PRELUDE + script, node.address) as trainer:
        node.pause()
        print(file=trainer.stdin, flush=True)
        assert [trainer.stdout.readline() for _ in range(2)] == ["interrupted\n"] * 2
        node.resume()
        print(file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "[] 7\n"


def test_a_forked_child_has_its_own_queue(node):
    script = """
    store.put("plug", bytes(64 << 20), tiffin.Pin.HARD)
    writer, reader = samples.Writer(store, max_pending=1), samples.Reader(store, framework="numpy")
    parents = writer.put("parent's", filled(1))
    if os.fork() == 0:
        try:
            parents.wait()
        except tiffin.InvalidArgument:
            writer.put("child's", filled(2), timeout=0)
            store.remove("plug")
            writer.close()
            os._exit(int(reader.take("child's")["data"][0]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    writer.close()
    print(reader.take("parent's")["data"][0], store.keys())
    """
    assert run_python(PRELUDE + script, node.address) == "2\n1 []"


def test_a_process_that_ends_stores_what_it_accepted(node):
    script = """
    import threading
    writer = samples.Writer(store)
    for number in range(3):
        writer.put(str(number), filled(number))
    del writer
    main = threading.main_thread()
    threading.Thread(target=lambda: main.join() or print("ended", flush=True)).start()
    """
    store = tiffin.connect(node.address)
    store.put("plug", bytes(64 << 20), tiffin.Pin.HARD)
    with python_process(PRELUDE + script, node.address) as writer:
        store.remove("plug")
        assert writer.wait() == 0
    assert sorted(store.keys()) == [b"0", b"1", b"2"]
