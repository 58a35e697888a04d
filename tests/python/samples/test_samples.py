"""Tests tiffin.samples: exact contents, the order and limits of puts, and each way of reading."""

import json
import random
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tiffin
from clusters import free_port
from processes import ROOT, Node, eventually, python_process, run_python
from tiffin import samples
from tiffin.samples._format import ELEMENT_BYTES
from tiffin.samples._gpu_read import read_to_gpu

MIB = 1 << 20


def filled(number, size=64):
    return {"data": np.full(size, number, np.uint8)}


def put(store, key, tensors, **options):
    with samples.Writer(store, **options) as writer:
        writer.put(key, tensors)


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).tolist()


def is_empty(store):
    return eventually(lambda: store.stats()["memory_used_bytes"] == 0) and store.keys() == []


@pytest.fixture(autouse=True)
def _no_pin_variables(monkeypatch):
    monkeypatch.delenv("TIFFIN_HARD_PIN", raising=False)
    monkeypatch.delenv("MOONCAKE_ENABLE_HARD_PIN", raising=False)


@pytest.fixture
def reader(store):
    with samples.Reader(store) as opened:
        yield opened


@pytest.fixture
def full_store(store):
    """Nothing fits until "plug" is removed."""
    store.put("plug", bytes(16 * MIB), tiffin.Pin.HARD)
    return store


STREAM = """
    import numpy as np
    from tiffin import samples
    address, count, size = sys.argv[1], *map(int, sys.argv[2:])
    words = np.random.PCG64(1).random_raw(size // 8 + count)

    def sample(number):
        # Lengths vary by up to 2%, so that the memory fragments.
        length = (size - number % 7 * (size // 350) * (count > 100)) // 8
        return {"number": np.int64(number), "states": words[number : number + length]}
"""
STREAM_WRITER = """
    with tiffin.connect(address) as store, samples.Writer(store, timeout=200) as writer:
        print("writing", flush=True)
        for number in range(count):
            writer.put(f"sample-{number}", sample(number))
"""
STREAM_TRAINER = """
    with tiffin.connect(address) as store, samples.Reader(store, framework="numpy") as reader:
        for number in range(count):
            taken, written = reader.take(f"sample-{number}"), sample(number)
            assert list(taken) == list(written)
            assert all(np.array_equal(taken[name], written[name]) for name in written)
    assert "torch" not in sys.modules
    print(number + 1)
"""


@pytest.mark.parametrize(("count", "size", "capacity"), [(10_000, MIB, 20), (20, 256 * MIB, 3)])
def test_a_long_stream_passes_through_a_small_store(folder, count, size, capacity):
    with Node(folder / "socket", "--memory", capacity * (size + 4096)) as node:
        store, arguments = tiffin.connect(node.address), (node.address, count, size)
        with python_process(STREAM + STREAM_WRITER, *arguments) as writer:
            store.wait([f"sample-{capacity - 1}"], timeout=200)
            assert store.stats()["objects"] == capacity
            assert run_python(STREAM + STREAM_TRAINER, *arguments) == str(count)
            assert writer.wait() == 0
        assert is_empty(store)
        assert store.stats()["evictions"] == 0


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("name", ELEMENT_BYTES)
def test_every_dtype_keeps_its_bits_in_every_shape(store, reader, name, copy):
    dtype = getattr(torch, name)
    raw = torch.randint(2 if name == "bool" else 256, (4, 6, 5 * dtype.itemsize), dtype=torch.uint8)
    whole = raw.view(dtype)
    tensors = {
        "dense": whole,
        "transposed": whole.permute(2, 0, 1),
        "sliced": whole[1:, ::2, 3],
        "expanded": whole[0, :1].expand(3, 5),
        "0-d": whole[1, 2, 3],
        "empty": whole[:, :0],
        "é\n\udc80": whole[0, 0, :1],
    }
    with samples.Writer(store) as writer:
        writer.put("key", tensors, copy=copy)
    with reader.borrow("key", remove=False) as borrowed:
        for sample in (borrowed, reader.take("key")):
            assert list(sample) == list(tensors)
            for got, given in zip(sample.values(), tensors.values(), strict=True):
                assert (got.dtype, got.shape, bits(got)) == (dtype, given.shape, bits(given))
                assert got.is_contiguous()
                assert got.data_ptr() % 64 == 0


def test_lazy_and_tracked_tensors_are_stored_as_their_values(store, reader):
    numbers = torch.randn(5, dtype=torch.complex64)
    tensors = {
        "conjugated": numbers.conj(),
        "negated": numbers.conj().imag,
        "tracked": torch.nn.Parameter(torch.randn(3)) * 2,
    }
    put(store, "key", tensors)
    sample = reader.take("key")
    assert all(torch.equal(sample[name], tensors[name]) for name in tensors)
    assert sample["tracked"].add_(1).requires_grad is False


def test_numpy_and_torch_read_each_others_samples(store, reader):
    grid = np.arange(12, dtype=np.float16).reshape(3, 4)
    put(store, "key", {"flipped": grid.T[::-1], "scalar": np.True_, "ids": torch.arange(3)})
    arrays = samples.Reader(store, framework="numpy").read("key")
    for sample in (arrays, {name: one.numpy() for name, one in reader.take("key").items()}):
        assert [one.dtype for one in sample.values()] == [np.float16, np.bool_, np.int64]
        assert [one.tolist() for one in sample.values()] == [grid.T[::-1].tolist(), True, [0, 1, 2]]


def test_a_dtype_that_numpy_lacks_leaves_the_sample_stored(store):
    put(store, "key", {"packed": torch.empty(2, dtype=torch.float4_e2m1fn_x2)})
    with pytest.raises(tiffin.InvalidArgument, match="NumPy lacks"):
        samples.Reader(store, framework="numpy").take("key")
    assert store.exists("key")


def test_tensors_are_made_on_the_chosen_device(store):
    put(store, "key", {"states": torch.ones(2, 3, dtype=torch.bfloat16)})
    got = samples.Reader(store, device="meta").take("key")["states"]
    assert (got.device.type, got.dtype, got.shape) == ("meta", torch.bfloat16, (2, 3))
    assert is_empty(store)


@pytest.mark.parametrize("dtype", ELEMENT_BYTES)
def test_the_read_for_gpus_keeps_every_byte(store, dtype):
    width = ELEMENT_BYTES[dtype]
    data = torch.randint(2 if dtype == "bool" else 256, (70 * width,), dtype=torch.uint8)
    values = data.view(getattr(torch, dtype))
    tensors = {"rows": values.view(7, 10), "none": values[:0], "scalar": values[3]}
    put(store, "key", tensors)
    sample, identity = read_to_gpu(store, b"key", "cpu")
    assert store.get("key").startswith(identity)
    for name, tensor in tensors.items():
        assert (sample[name].dtype, sample[name].shape) == (tensor.dtype, tensor.shape)
    assert sample["rows"].view(torch.uint8).flatten().tolist() == data.tolist()
    assert sample["scalar"].view(1).view(torch.uint8).tolist() == data.view(70, -1)[3].tolist()


def test_the_read_for_gpus_gives_up_on_a_sample_that_is_replaced_under_it(store, monkeypatch):
    put(store, "key", {"data": torch.zeros(4, dtype=torch.int32)})
    put(store, "other", {"data": torch.ones(4, dtype=torch.float32)})
    get_into = tiffin.Store.get_into

    def read_and_replace(*arguments, **keywords):
        length = get_into(*arguments, **keywords)
        store.put("key", store.get("other"), overwrite=True)
        return length

    monkeypatch.setattr(tiffin.Store, "get_into", read_and_replace)
    assert read_to_gpu(store, b"key", "cpu") is None
    assert read_to_gpu(store, b"key", "cpu")[0]["data"].tolist() == [1.0] * 4


def test_tensors_may_be_changed_as_soon_as_put_returns(full_store, reader):
    tensor = torch.zeros(1000)
    with samples.Writer(full_store) as writer:
        puts = [writer.put(str(number), {"data": tensor.fill_(number)}) for number in range(5)]
        tensor.fill_(-1)
        assert not any(one.done() for one in puts)
        full_store.remove("plug")
    assert [reader.take(str(number))["data"].unique().item() for number in range(5)] == [*range(5)]


@pytest.mark.parametrize("bound", [{"max_pending": 3}, {"buffer_size": 3 * 1024}])
def test_put_waits_while_the_buffers_are_full(full_store, reader, bound):
    with samples.Writer(full_store, **bound) as writer, ThreadPoolExecutor() as threads:
        first, *_ = [writer.put(str(number), filled(number, 1024)) for number in range(3)]
        with pytest.raises(tiffin.StoreFull, match=r"'refused' was not accepted in 0\.05 s"):
            writer.put("refused", filled(9), timeout=0.05)
        for waiting in (writer.flush, first.result):
            with pytest.raises(tiffin.Timeout, match="still pending"):
                waiting(timeout=0.01)
        blocked = threads.submit(writer.put, "3", filled(3, 1024))
        assert (writer.pending, first.wait(0.05), blocked.done()) == (3, False, False)
        full_store.remove("plug")
        blocked.result().result()
    assert [reader.take(str(number))["data"].unique().item() for number in range(4)] == [*range(4)]
    assert is_empty(full_store)


def test_a_small_sample_does_not_overtake_a_large_one(store, reader):
    with samples.Writer(store) as writer:
        writer.put("first", filled(1, 10 * MIB)).result()
        writer.put("large", filled(2, 12 * MIB))
        small = writer.put("small", filled(3, 5 * MIB))
        assert not small.wait(0.2)
        assert [reader.take(key)["data"][-1] for key in ("first", "large", "small")] == [1, 2, 3]


def test_threads_share_a_writer_and_a_reader(store):
    def data(key):
        return np.frombuffer(random.Random(key).randbytes(key * 7919 % 30_000), np.uint8)

    def write(keys):
        for key in keys:
            writer.put(str(key), {"data": data(key)}, copy=key % 5 > 0)

    def read(keys):
        return all(np.array_equal(reader.take(str(key))["data"], data(key)) for key in keys)

    reader, shares = samples.Reader(store, framework="numpy"), [range(n, 900, 3) for n in range(3)]
    with samples.Writer(store, buffer_size=70_000) as writer, ThreadPoolExecutor(6) as threads:
        written, matched = threads.map(write, shares), threads.map(read, shares)
        assert (list(written), list(matched)) == ([None] * 3, [True] * 3)
    assert is_empty(store)


@pytest.mark.parametrize(
    ("setting", "ours", "torchspecs", "pinned"),
    [
        (None, "", "", True),
        (None, "0", "", False),
        (None, "", "0", True),
        (None, "on", "0", True),
        (None, "no", "1", False),
        (True, "0", "0", True),
        (False, "1", "1", False),
    ],
)
def test_hard_pins(store, monkeypatch, setting, ours, torchspecs, pinned):
    monkeypatch.setenv("TIFFIN_HARD_PIN", ours)
    monkeypatch.setenv("MOONCAKE_ENABLE_HARD_PIN", torchspecs)
    with samples.Writer(store, hard_pin=setting) as writer:
        writer.put("key", filled(1, MIB))
    assert all(store.put(str(number), bytes(4 * MIB)) for number in range(8))
    assert store.exists("key") == writer.hard_pin == pinned


def test_a_duplicate_key_is_reported_once_and_harms_no_other_sample(full_store, reader):
    with samples.Writer(full_store) as writer:
        *_, last = [writer.put(key, filled(number)) for number, key in enumerate("aab")]
        full_store.remove("plug")
        last.result()
        with pytest.raises(tiffin.InvalidArgument, match=r"'a' was not stored.*not accepted"):
            writer.put("c", filled(3))
        with pytest.raises(tiffin.InvalidArgument, match="its key has a value"):
            writer.put("b", filled(4)).result()
        writer.flush()
        writer.put("b", filled(5))
        with pytest.raises(tiffin.InvalidArgument, match="'b' was not stored"):
            writer.close()
    assert [reader.take(key)["data"][0] for key in "ab"] == [0, 2]
    assert is_empty(full_store)


def test_a_sample_that_finds_no_space_fails_with_those_behind_it(full_store):
    with samples.Writer(full_store, timeout=1) as writer:
        puts = [writer.put(key, filled(1)) for key in "abc"]
        with pytest.raises(tiffin.StoreFull, match=r"'a' was not stored.*Nor were 'b', 'c'"):
            writer.flush()
        with pytest.raises(tiffin.Cancelled, match="queued behind 'a'"):
            puts[2].result()
        full_store.remove("plug")
        assert is_empty(full_store)
        writer.put("a", filled(2)).result()


def test_abort_cancels_what_waits_and_an_exception_does_not(full_store):
    writer = samples.Writer(full_store)
    puts = [writer.put(key, filled(1)) for key in "ab"]
    writer.abort()
    for one in puts:
        with pytest.raises(tiffin.Cancelled):
            one.result(timeout=0)
    with pytest.raises(tiffin.InvalidArgument, match="closed"):
        writer.put("c", filled(1))

    def fail_after_a_put():
        with samples.Writer(full_store) as other:
            other.put("d", filled(1))
            full_store.remove("plug")
            raise KeyError

    with pytest.raises(KeyError):
        fail_after_a_put()
    assert full_store.keys() == [b"d"]


@pytest.mark.parametrize(
    ("key", "tensors", "message"),
    [
        ("", filled(1), "give 1 to 1024"),
        (7, filled(1), "str or bytes"),
        ("\udc80", filled(1), "surrogate"),
        ("key", {}, "one or more tensors"),
        ("key", [np.ones(1)], "one or more tensors"),
        ("key", {1: np.ones(1)}, "give a str"),
        ("key", {"x": [1, 2]}, "'x' is a list"),
        ("key", {"x": np.array([None])}, "dtype object"),
        ("key", {"x": np.ones(1, ">f4")}, "byte order"),
        ("key", {"x": np.ma.masked_array([1], [True])}, "masked"),
        ("key", {"x": torch.ones(2).to_sparse()}, "give a dense one"),
        ("key", {"x": torch.ones(2, device="meta")}, "give a dense one"),
        ("key", {"x": torch.ones([1] * 33)}, "33 axes"),
        ("key", {"x" * MIB: np.ones(1)}, "shorten the names"),
        ("key", filled(1, 1025), "raise buffer_size"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_sample_is_refused_at_once(store, key, tensors, message):
    with samples.Writer(store, buffer_size="1KiB") as writer:
        with pytest.raises(tiffin.InvalidArgument, match=message):
            writer.put(key, tensors)
        writer.put("good", filled(1, 1024))
    assert store.keys() == [b"good"]


def test_a_sample_larger_than_the_store_fails_alone(store):
    with samples.Writer(store, buffer_size=64) as writer:
        with pytest.raises(tiffin.InvalidArgument, match="give the node more memory"):
            writer.put("huge", filled(1, 16 * MIB), copy=False).result()
        writer.put("good", filled(1))
    assert store.keys() == [b"good"]


def test_bad_settings_are_refused(store, monkeypatch):
    for kind, options in [
        (samples.Writer, {"hard_pin": "no"}),
        (samples.Writer, {"max_pending": 0}),
        (samples.Writer, {"replicas": 9}),
        (samples.Writer, {"timeout": 0}),
        (samples.Writer, {"buffer_size": 1.5}),
        (samples.Writer, {"buffer_size": "1000TiB"}),
        (samples.Reader, {"timeout": float("nan")}),
        (samples.Reader, {"remove_attempts": 0}),
        (samples.Reader, {"framework": "jax"}),
        (samples.Reader, {"device": "cuda:99"}),
        (samples.Reader, {"device": "cuda", "framework": "numpy"}),
    ]:
        with pytest.raises(tiffin.InvalidArgument, match=next(iter(options))):
            kind(store, **options)
    with pytest.raises(tiffin.InvalidArgument, match="store is"):
        samples.Reader(store.address)
    monkeypatch.setenv("TIFFIN_HARD_PIN", "maybe")
    with pytest.raises(tiffin.InvalidArgument, match="TIFFIN_HARD_PIN is 'maybe'"):
        samples.Writer(store)


def test_a_take_waits_without_polling(store, reader, monkeypatch):
    looks, size_many = [], store.size_many
    monkeypatch.setattr(store, "size_many", lambda keys: looks.append(keys) or size_many(keys))
    with pytest.raises(tiffin.Timeout, match=r"'key' did not arrive in 0\.3 s"):
        reader.take("key", timeout=0.3)
    assert len(looks) == 1
    with ThreadPoolExecutor() as threads:
        taken = threads.submit(reader.take, "key")
        assert eventually(lambda: len(looks) == 2)
        put(store, "key", filled(7))
        assert taken.result()["data"][0] == 7
    assert len(looks) <= 3


def test_a_take_removes_despite_a_lease_and_a_read_does_not(store, reader):
    put(store, "shared", filled(1))
    put(store, "own", filled(2))
    with store.lease(["shared", "own"]):
        assert [reader.read("shared")["data"][0] for _ in range(2)] == [1, 1]
        assert reader.take("own", timeout=0)["data"][0] == 2
        assert store.keys() == [b"shared"]
        reader.remove("shared")
        assert is_empty(store)


@pytest.mark.parametrize("size", [64, 6400])
def test_a_value_that_is_replaced_during_a_take_is_read_whole(store, reader, monkeypatch, size):
    put(store, "key", filled(1, 640))
    put(store, "next", filled(2, size))
    size_many, replacement = store.size_many, store.get("next")

    def then_replace(keys):
        sizes = size_many(keys)
        store.put("key", replacement, overwrite=True)
        return sizes

    monkeypatch.setattr(store, "size_many", then_replace)
    assert reader.take("key")["data"].tolist() == [2] * size


@pytest.mark.filterwarnings("error")
def test_borrowed_tensors_are_in_place_and_outlive_their_block(store, reader):
    put(store, "key", filled(7, 10 * MIB))
    with pytest.raises(KeyError), reader.borrow("key") as sample:
        sample["absent"]
    with reader.borrow("key") as sample, store.view("key") as value:
        kept = sample["data"]
        assert kept.data_ptr() == np.frombuffer(value, np.uint8)[-10 * MIB :].ctypes.data
    assert (sample, store.keys()) == ({}, [])
    with pytest.raises(tiffin.StoreFull):
        store.put("other", bytes(10 * MIB), timeout=0.3)
    assert kept.unique().tolist() == [7]
    del kept
    assert is_empty(store)


def test_a_removal_keeps_a_newer_sample_under_its_key(store, reader):
    put(store, "key", filled(1))
    with reader.borrow("key") as slow_trainers:
        assert reader.take("key")["data"][0] == slow_trainers["data"][0] == 1
        put(store, "key", filled(2))
    assert reader.take("key", timeout=0)["data"][0] == 2


def encoded(table, payload=b"", version=1, identity=bytes(16)):
    """Encodes a value as the manual specifies."""
    text = table if isinstance(table, bytes) else json.dumps(table).encode()
    start = b"TIFFSMPL" + struct.pack("<II", version, len(text)) + identity
    header = start + struct.pack("<I", zlib.crc32(start + text)) + text
    return header + bytes(-len(header) % 64) + payload


def test_the_stored_format_is_that_of_the_manual(store):
    with samples.Writer(store) as writer:
        writer.put("stale", filled(255, 4096)).result()
        writer.put("key", {"a": np.array([[1, 2]], np.int16), "b": torch.tensor(True)})
    value, payload = store.get("key"), b"\1\0\2\0".ljust(64, b"\0") + b"\1".ljust(64, b"\0")
    table = [["a", "int16", [1, 2]], ["b", "bool", []]]
    assert value == encoded(table, payload, identity=value[16:32])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"x", "not a sample"),
        (b"TIFFSMPL\1", "ends inside its header"),
        (encoded([["a", "int8", [1]]], bytes(64), version=2), "has format 2"),
        (encoded([["a", "int8", [1]]])[:40], "table is too long"),
        (encoded([["a", "int8", [65]]], bytes(64)), "describes 192"),
        (encoded([["a", "int8", [1]]], bytes(128)), "describes 128"),
        (encoded([["a", "object", [1]]], bytes(64)), "unknown dtype"),
        (encoded([["a", "int8", [-1, -1]]], bytes(64)), "malformed"),
        (encoded([["a", "int8", [0, 2**63]]]), "malformed"),
        (encoded([["a", "int8", [0]]] * 2), "malformed"),
        (encoded([[[], "int8", [0]]]), "malformed"),
        (encoded(b"[" * 100_000), "malformed"),
        (encoded(7), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_corrupt_value_is_refused_and_stays(store, reader, value, message):
    store.put("key", value)
    with pytest.raises(tiffin.InvalidArgument, match=message):
        reader.take("key")
    with pytest.raises(tiffin.InvalidArgument, match=message), reader.borrow("key"):
        pass
    assert store.get("key") == value


def test_any_changed_bit_of_a_header_is_noticed(store, reader):
    put(store, "key", {"a": np.ones((2, 3), np.float32)})
    value = store.get("key")
    for bit in range(8 * (value.index(b"]]]") + 3)):
        corrupt = bytearray(value)
        corrupt[bit // 8] ^= 1 << bit % 8
        store.put("key", corrupt, overwrite=True)
        with pytest.raises(tiffin.InvalidArgument, match="'key'"):
            reader.take("key")


def check_stream(source, sink, count, **options):
    def states(number):
        return torch.arange(number, number + 250_000, dtype=torch.int32).view(500, 500).T

    def write():
        with samples.Writer(source, **options) as writer:
            for number in range(count):
                writer.put(str(number), {"states": states(number)}, copy=number % 3 > 0)

    with ThreadPoolExecutor() as threads, samples.Reader(sink) as reader:
        written = threads.submit(write)
        for number in range(0, count, 2):
            assert torch.equal(reader.take(str(number))["states"], states(number))
            with reader.borrow(str(number + 1)) as sample:
                assert torch.equal(sample["states"], states(number + 1))
        written.result()


def test_over_tcp(folder):
    listen = f"127.0.0.1:{free_port()}"
    with Node(folder / "socket", "--memory", "3MiB", "--listen", listen):
        source, sink = (tiffin.connect(f"tcp://{listen}", timeout=30) for _ in range(2))
        check_stream(source, sink, 40)
        assert is_empty(sink)


@pytest.mark.parametrize("replicas", [1, 2])
def test_across_a_cluster_that_is_smaller_than_the_stream(cluster, replicas):
    stores = cluster.start(3, memory="4MiB")
    check_stream(stores[0], stores[1], 60, replicas=replicas)
    assert all(map(is_empty, stores))


def test_through_a_disk(folder):
    with tiffin.open("3MiB", folder, "64MiB", timeout=30) as store:
        with samples.Writer(store) as writer:
            for number in range(12):
                writer.put(str(number), filled(number, MIB))
        reader = samples.Reader(store)
        assert [reader.take(str(n))["data"].unique().item() for n in range(12)] == [*range(12)]
        assert store.keys() == []


@pytest.mark.timeout(900)  # The first run downloads the model.
def test_the_example_trains_a_draft_head():
    command = [sys.executable, ROOT / "examples" / "hidden_states.py", "--steps", "10"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 5
    assert losses[-1] < 0.8 * losses[0]
    assert "took all 10 samples" in output
