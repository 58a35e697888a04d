"""Tests tiffin.Store as Python programs use it."""

import asyncio
import gc
import pickle
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tiffin
from processes import eventually


def test_the_basic_calls(store):
    assert store.put("key", b"value") is True
    assert store.put(b"key", b"other") is False
    assert store.get("key") == b"value"
    assert store.get("key", offset=1, length=3) == b"alu"
    buffer = bytearray(8)
    assert store.get_into("key", buffer) == 5
    assert buffer == b"value\0\0\0"
    assert store.put("key", [b"a", bytearray(b"b"), memoryview(b"c")], overwrite=True)
    assert store.get_many(["key", "absent"]) == [b"abc", None]
    assert store.exists_many(key for key in ("key", "absent")) == [True, False]
    assert store.size_many(["key", "absent"]) == [3, None]
    assert store.keys() == [b"key"]
    store.flush()
    assert store.remove_many(["key", "key"]) == [True, False]
    assert (store.get("key"), store.get_into("key", buffer)) == (None, None)
    assert store.put_many([], []) == []
    stats = store.stats()
    assert (stats["objects"], stats["memory_used_bytes"], stats["disk_used_bytes"]) == (0, 0, 0)


def test_bad_items_fail_alone_and_change_nothing(store):
    keys = ["", "k" * 1025, 7, "\ud800", "huge", "empty", "text", "objects", "good"]
    values = [b"v", b"v", b"v", b"v", bytes(17 << 20), b"", "v", np.array([None]), b"12345678"]
    causes = ["empty", "1024", "not int", "surrogate", "whole store", "empty", "encode", "objects"]
    *errors, good = store.put_many(keys, values)
    for error, cause in zip(errors, causes, strict=True):
        assert isinstance(error, tiffin.InvalidArgument)
        assert cause in str(error)
    assert good is True
    assert store.keys() == [b"good"]

    short, fits = bytearray(7), bytearray(8)
    results = store.get_many_into(["good"] * 4, [short, bytes(8), None, fits])
    assert "the buffer has 7 bytes" in str(results[0])
    assert "read-only" in str(results[1])
    assert "not NoneType" in str(results[2])
    assert (results[3], short, fits) == (8, bytes(7), b"12345678")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda store: store.put("", b"v"), "key is empty"),
        (lambda store: store.get(None), "not NoneType"),
        (lambda store: store.exists_many("key"), "must be a list"),
        (lambda store: store.put_many(["a", "b"], [b"v"]), "2 keys and 1 values"),
        (lambda store: store.put_many(["a", 1], [b"v", b"v"], atomic=True), "not int"),
        (lambda store: store.put("key", b"v", pin="hard"), "tiffin.Pin"),
        (lambda store: store.put("key", b"v", pin_ttl=1), "only a soft pin"),
        (lambda store: store.put("key", b"v", replicas=2), "one copy"),
        (lambda store: store.blocks().put("key", b"v", overwrite=True), "immutable"),
        (lambda store: store.get("key", offset=-1), "offset is -1"),
        (lambda store: store.wait(["key"], float("nan")), "timeout is nan"),
        (lambda store: store.lease(["key"], ttl=4000), "1 hour"),
        (lambda store: store.namespace("n" * 256), "255"),
        (lambda _: tiffin.open(memory="lots"), "not a size"),
        (lambda _: tiffin.open(memory=4), "with a unit"),
        (lambda _: tiffin.connect("tcp://localhost"), "not HOST:PORT"),
        (lambda _: tiffin.connect("/" + "x" * 200), "shorter"),
    ],
)
def test_bad_arguments_name_their_cause(store, call, cause):
    with pytest.raises(tiffin.InvalidArgument, match=cause):
        call(store)
    assert store.stats()["objects"] == 0


def test_an_error_is_falsy_as_a_result_and_still_crosses_a_thread_pool(store):
    (error,) = store.exists_many([""])
    assert not error

    def raise_it():
        raise error

    with ThreadPoolExecutor() as pool, pytest.raises(tiffin.InvalidArgument):
        pool.submit(raise_it).result()
    assert pickle.loads(pickle.dumps(error))


def test_a_view_is_read_only_and_lives_as_long_as_any_array_made_from_it(store):
    store.put("key", b"x" * 4096)
    with store.view("absent") as data:
        assert data is None
    with store.view("key") as data:
        assert data.readonly
        array = np.frombuffer(data, np.uint8)
    store.remove("key")
    store.put_many(map(str, range(64)), [b"y" * (1 << 19)] * 64)
    assert array.tobytes() == b"x" * 4096
    assert store.stats()["retired_bytes"] == 4096
    del array, data
    assert store.stats()["retired_bytes"] == 0


def test_a_reservation_cannot_be_written_once_it_has_ended(store):
    with store.reserve("key", 4) as reservation:
        array = np.frombuffer(reservation.data, np.uint8)
        array[:] = [1, 2, 3, 4]
        with pytest.raises(tiffin.InvalidArgument, match="still alive"):
            reservation.commit()
        del array
        assert reservation.commit()
    assert store.get("key") == bytes([1, 2, 3, 4])
    assert store.reserve("key", 4) is None

    with store.reserve("dropped", 64) as reservation:
        straggler = reservation.data[:]
    assert store.stats()["reserved_bytes"] == 64
    del straggler
    assert store.stats()["reserved_bytes"] == 0
    with pytest.raises(tiffin.InvalidArgument, match="aborted"):
        reservation.commit()


def test_pins_leases_and_namespaces(store):
    tenant = store.namespace("tenant")
    tenant.put("key", bytes(16 << 20), pin=tiffin.Pin.HARD)
    with pytest.raises(tiffin.StoreFull, match="for 'key'"):
        store.put("key", b"v", timeout=0.5)
    with tenant.lease(["key", "absent"]) as lease:
        assert lease.held == [True, False]
        with pytest.raises(tiffin.Leased):
            tenant.remove("key")
        assert tenant.get_into("key", bytearray(1), offset=5, lease=lease.id) == 1
        assert store.stats()["leases"] == 0
    assert tenant.pin_many(["key"], tiffin.Pin.SOFT, pin_ttl=60) == [True]
    assert store.stats()["soft_pinned_objects"] == 1
    assert (store.invalidate(), tenant.invalidate()) == (0, 1)


def test_wait_releases_the_gil_and_times_out(store):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(store.wait, ["a", "b"], 60)
        assert eventually(lambda: store.stats()["waiting_calls"] == 1)
        store.put_many(["a", "b"], [b"1", b"2"], atomic=True)
        waiting.result()
    with pytest.raises(tiffin.Timeout, match="'c'"):
        store.wait(["a", "c"], 0.01)


def test_every_batch_can_be_submitted(store):
    buffer = bytearray(1)
    assert store.submit_put_many(["key"], [b"v"]).result() == [True]
    assert store.submit_wait(["key"]).result() is None
    assert store.submit_get_many(["key"]).result() == [b"v"]
    assert store.submit_get_many_into(["key"], [buffer]).result() == [1]
    assert store.submit_exists_many(["key"]).result() == [True]
    assert store.submit_size_many(["key"]).result() == [1]
    assert store.submit_pin_many(["key"], tiffin.Pin.HARD).result() == [True]
    assert store.submit_lease(["key"]).result().held == [True]
    assert store.submit_remove_many(["key"], force=True).result() == [True]
    buffer.extend(b"resizing needs the job to have let go")


def test_a_job_can_be_polled_cancelled_and_dropped(store):
    job = store.submit_wait(["key"])
    assert not job.done()
    assert select.select([job], [], [], 0.01)[0] == []
    store.submit_put_many(["key"], [bytes(8 << 20)])
    gc.collect()
    assert select.select([job], [], [], 30)[0] == [job]

    job = store.submit_wait(["never"])
    job.cancel()
    for _ in range(2):
        with pytest.raises(tiffin.Cancelled):
            job.result()


def test_jobs_can_be_awaited(store):
    async def main():
        job = store.submit_wait(["key"])

        async def wait():
            await job

        _, _, stored = await asyncio.gather(wait(), wait(), store.submit_put_many(["key"], [b"v"]))
        assert stored == [True]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(store.submit_wait(["never"]), 0.05)

    asyncio.run(main())
    assert store.stats()["waiting_calls"] == 0


def test_close_ends_calls_and_refuses_later_ones():
    store = tiffin.open(memory="1MiB")
    failures = []

    def wait():
        with pytest.raises(tiffin.Cancelled) as caught:
            store.wait(["never"], 60)
        failures.append(caught)

    thread = threading.Thread(target=wait)
    thread.start()
    assert eventually(lambda: store.stats()["waiting_calls"] == 1)
    store.close()
    store.close()
    thread.join()
    assert failures
    with pytest.raises(tiffin.Unavailable, match="closed"):
        store.get("key")


def test_a_value_beyond_four_gibibytes():
    piece = np.random.default_rng(0).bytes((1 << 20) + 8)
    pieces = 4100
    with tiffin.open(memory=pieces * len(piece) + 64) as store:
        assert store.put("key", [piece] * pieces)
        assert store.size_many(["key"])[0] > 1 << 32
        assert store.get("key", offset=(pieces - 1) * len(piece)) == piece
        with store.view("key") as data:
            rows = np.frombuffer(data, np.uint64).reshape(pieces, -1)
            assert all(np.array_equal(row, rows[-1]) for row in rows)
