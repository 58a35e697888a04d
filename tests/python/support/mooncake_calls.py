"""Makes calls to `mooncake.store`. The parity tests run this on Mooncake's wheel and on ours.

    mooncake_calls.py SCENARIO MASTER METADATA_URL OUTPUT

It writes each call with its result. No choice depends on a result, so the two lists line up.
"""

import ctypes
import json
import random
import sys
import time
import zlib
from pathlib import Path

import torch

from mooncake import store as api

MIB = 1 << 20
AREA_BYTES = 2 * MIB
SLOT_BYTES = 256 << 10
SHORT_LEASE = 1.0  # Seconds, in the scenario "expiry".
DTYPES = [
    torch.float32, torch.float64, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32,
    torch.uint32, torch.int64, torch.uint64, torch.bool, torch.float16, torch.bfloat16,
    torch.float8_e4m3fn, torch.float8_e5m2,
]  # fmt: skip


def to_json(value):
    if isinstance(value, torch.Tensor):
        dense = value.contiguous()
        data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        return [str(value.dtype), list(value.shape), to_json(data)]
    if isinstance(value, api.BufferHandle):
        view = memoryview(value)
        assert ctypes.string_at(value.ptr(), value.size()) == view.tobytes()
        return [len(value), view.readonly, view.ndim, view.itemsize, to_json(view.tobytes())]
    if isinstance(value, api.ReplicaDescriptor):
        kinds = [value.is_memory_replica(), value.is_disk_replica(), value.is_local_disk_replica()]
        return [*kinds, value.status.name, value.get_memory_descriptor().buffer_descriptor.size]
    if isinstance(value, bytes | bytearray | memoryview):
        return f"{len(value)} bytes {zlib.crc32(value):08x}"
    if isinstance(value, list | tuple):
        return [to_json(each) for each in value]
    if isinstance(value, dict):
        return {key: to_json(each) for key, each in sorted(value.items())}
    return value if isinstance(value, int | str | None) else type(value).__name__


def config(**fields):
    made = api.ReplicateConfig()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


class Run:
    def __init__(self, master, metadata):
        self.master, self.metadata = master, metadata
        self.log = []
        self.area = bytearray(AREA_BYTES)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.area))
        self.stores = []

    def open(self, segment=64 * MIB, local_buffer=8 * MIB):
        store = api.MooncakeDistributedStore()
        given = ("127.0.0.1", self.metadata, segment, local_buffer, "tcp", "", self.master)
        assert store.setup(*given) == 0
        assert store.register_buffer(self.base, AREA_BYTES) == 0
        self.stores.append(store)
        return store

    def record(self, name, call, *arguments, **keywords):
        try:
            result = to_json(call(*arguments, **keywords))
        except (TypeError, RuntimeError, AttributeError) as error:
            result = type(error).__name__
        self.log.append([name, result])
        return result

    def call(self, store, name, /, *arguments, **keywords):
        shown = json.dumps(self.relative(to_json([*arguments, *keywords.values()])))
        return self.record(f"{name} {shown[:300]}", getattr(store, name), *arguments, **keywords)

    def relative(self, value):
        if isinstance(value, list):
            return [self.relative(each) for each in value]
        is_address = isinstance(value, int) and 0 <= value - self.base < AREA_BYTES
        return f"area+{value - self.base}" if is_address else value

    def record_area(self):
        self.log.append(["the area", to_json(self.area)])


class RandomCalls:
    """Makes seeded random calls of every kind, by three clients, on a few keys."""

    def __init__(self, run, seed):
        self.run, self.random = run, random.Random(seed)
        self.stores = [run.open(), run.open(), run.open(segment=0)]
        self.sizes = {f"key-{number}": self.size() for number in range(24)}

    def run_steps(self, steps):
        writes = [self.put, self.put_parts, self.put_batch, self.put_from, self.put_pieces]
        reads = [self.get, self.get_into, self.get_pieces, self.get_ranges, self.get_in_session]
        actions = [*writes, *reads, self.look_up, self.remove, self.remove, self.tensors]
        for _ in range(steps):
            self.store = self.random.choice(self.stores)
            self.random.choice(actions)()
        self.call("get_batch", list(self.sizes))

    def call(self, name, /, *arguments, **keywords):
        return self.run.call(self.store, name, *arguments, **keywords)

    def pick(self, *choices):
        return self.random.choice(choices)

    def size(self):
        return self.pick(1, 7, 64, 4096, 5000, 70_001, 200_000)

    def keys(self):
        return self.random.sample(list(self.sizes), self.random.randint(1, 6))

    def value(self, key):
        return self.random.randbytes(self.sizes[key])

    def config(self, count=1):
        enable = api.SoftPinAction.ENABLE
        usual = [{}, {}, {}, {"with_hard_pin": True}, {"soft_pin_action": enable}]
        rare = [
            {"soft_pin_action": enable, "soft_pin_ttl_ms": 60_000},
            {"preferred_segment": self.pick(*self.stores[:2]).get_hostname()},
            {"preferred_segments": ["nowhere:1"], "data_type": api.ObjectDataType.KVCACHE},
            {"group_ids": [""] * count},
            {"group_ids": [""] * (count + 1)},
            {"replica_num": 0},
            {"soft_pin_ttl_ms": 5},
        ]
        return config(**self.pick(*usual, *usual, *rare))

    def place(self, slot, data=b""):
        """Writes `data` at an unaligned address in a slot, and returns the address."""
        offset = slot * SLOT_BYTES + self.random.randrange(999)
        self.run.area[offset : offset + len(data)] = data
        return self.run.base + offset

    def cut(self, size):
        ends = sorted({self.random.randint(1, size) for _ in range(3)} | {size})
        return list(zip([0, *ends], ends, strict=False))

    def pieces(self, keys, filled):
        starts, sizes = [], []
        for slot, key in enumerate(keys):
            cuts = self.cut(self.sizes[key])
            start = self.place(slot, self.random.randbytes(self.sizes[key] + 64 if filled else 0))
            starts.append([start + first + 9 * at for at, (first, _) in enumerate(cuts)])
            sizes.append([end - first for first, end in cuts])
        return starts, sizes

    def put(self):
        key, verb = self.keys()[0], self.pick("put", "put", "upsert")
        kind = self.pick(bytes, bytearray, memoryview)
        self.call(verb, key, kind(self.value(key)), self.config())

    def put_parts(self):
        key = self.keys()[0]
        value = self.value(key)
        parts = [value[first:end] for first, end in self.cut(len(value))]
        self.call(self.pick("put_parts", "upsert_parts"), key, *parts, config=self.config())

    def put_batch(self):
        keys, verb = self.keys(), self.pick("put_batch", "upsert_batch")
        self.call(verb, keys, [self.value(key) for key in keys], self.config(len(keys)))

    def put_from(self):
        keys, verb = self.keys(), self.pick("put", "put", "upsert")
        starts = [self.place(slot, self.value(key)) for slot, key in enumerate(keys)]
        sizes = [self.sizes[key] for key in keys]
        if len(keys) == 1:
            self.call(f"{verb}_from", keys[0], starts[0], sizes[0], self.config())
        else:
            self.call(f"batch_{verb}_from", keys, starts, sizes, config=self.config(len(keys)))

    def put_pieces(self):
        keys = self.keys()
        given = self.pieces(keys, filled=True)
        self.call("batch_put_from_multi_buffers", keys, *given, self.config(len(keys)))

    def get(self):
        keys = self.keys()
        name = self.pick("get", "get_buffer", "get_batch", "batch_get_buffer")
        self.call(name, keys if "batch" in name else keys[0])

    def get_into(self):
        keys = self.keys()
        starts = [self.place(slot) for slot in range(len(keys))]
        sizes = [self.sizes[key] + self.pick(0, 0, 100, -1) for key in keys]
        if len(keys) == 1:
            self.call("get_into", keys[0], starts[0], sizes[0])
        else:
            self.call("batch_get_into", keys, starts, sizes)
        self.run.record_area()

    def get_pieces(self):
        keys = self.keys()
        starts, sizes = self.pieces(keys, filled=False)
        sizes[0][-1] -= self.pick(0, 0, 1)
        self.call("batch_get_into_multi_buffers", keys, starts, sizes)
        self.run.record_area()

    def ranges(self, keys):
        """Returns, for each key, its ranges' target offsets, source offsets and sizes."""
        cuts = [self.cut(self.sizes[key]) for key in keys]
        for some in cuts:
            self.random.shuffle(some)
        sources = [[first for first, _ in some] for some in cuts]
        targets = [[slot * SLOT_BYTES + 3 + at for at in some] for slot, some in enumerate(sources)]
        return targets, sources, [[end - first for first, end in some] for some in cuts]

    def get_ranges(self):
        keys = self.keys()
        targets, sources, sizes = self.ranges(keys)
        sources[0][0] += self.pick(0, 0, MIB)
        self.call("get_into_ranges", [self.run.base + 5], [keys], [targets], [sources], [sizes])
        self.run.record_area()

    def get_in_session(self):
        keys = self.keys()
        targets, sources, sizes = self.ranges(keys)
        starts = [[self.run.base + target for target in some] for some in targets]
        self.call("batch_get_session_start", keys[self.pick(0, 0, 1) :])
        self.call("batch_get_into_multi_buffer_ranges", keys, starts, sizes, sources)
        self.call("batch_get_session_end", keys)
        self.run.record_area()

    def look_up(self):
        keys = self.keys()
        names = ("is_exist", "batch_is_exist", "get_size", "get_replica_desc")
        name = self.pick(*names, "batch_get_replica_desc")
        self.call(name, keys if "batch" in name else keys[0])

    def remove(self):
        keys, force = self.keys(), self.pick(False, True)
        kind = self.random.randrange(20)
        if kind == 0:
            self.call("remove_all", force=force)
        elif kind < 3:
            self.call("remove_by_regex", self.pick(r"y-1\d", "^key-[2-5]$", "ten"), force)
        elif kind < 9:
            self.call("remove", keys[0], force=force)
        else:
            self.call("batch_remove", keys, force=force)

    def tensor(self):
        dtype, shape = self.pick(*DTYPES), self.pick((4,), (2, 6), (4, 2, 8), (2, 0), (64, 32))
        count = torch.Size(shape).numel()
        data = torch.tensor([self.random.randrange(2) for _ in range(count)]).to(dtype).view(shape)
        return data.transpose(0, -1) if self.pick(False, True) else data

    def tensors(self):
        key, other = (f"tensor-{number}" for number in self.random.sample(range(6), 2))
        write = self.pick("put", "pub", "upsert", "batch_put", "batch_upsert", "shards", "copy")
        if write == "shards":
            self.call("put_tensor_with_tp", key, self.tensor(), tp_size=2, split_dim=0)
            self.call("get_tensor_with_tp", key, tp_rank=self.pick(0, 1), tp_size=2)
            self.call("get", f"{key}_tp_1")
        elif write == "copy":
            size = 304 + self.tensor().nbytes
            self.call("get_tensor_into", key, self.run.base, SLOT_BYTES)
            self.call("put_tensor_from", other, self.run.base, size)
        elif write.startswith("batch"):
            self.call(f"{write}_tensor", [key, other], [self.tensor(), self.tensor()])
        else:
            self.call(f"{write}_tensor", key, self.tensor())
        self.call("get_tensor", key)
        self.call("batch_get_tensor", [other, "absent", key])
        self.call("get", key)


def bad_arguments(run):
    store, base = run.open(local_buffer=MIB), run.base
    store.put("there", b"0123456789")
    calls = [
        ("put", "", b"x"), ("put", "k", b""), ("put", "k", "text"), ("put", 5, b"x"),
        ("put", "k", b"x", None), ("put", "k", bytes(2 * MIB)), ("put", b"raw", b"x"),
        ("get", "raw"), ("put", "ключ\n", b"x"), ("get", "ключ\n"), ("get", ""), ("is_exist", ""),
        ("get_size", ""), ("remove", ""), ("get_into", "", base, 9), ("get_into", "there", base, 0),
        ("get_into", "there", base, -1), ("put_parts", "k"), ("put_parts", "k", b"", b""),
        ("put_parts", "k", memoryview(bytes(8)).cast("I")), ("put_parts", "k", "text"),
        ("put_batch", [], []), ("put_batch", ["a", "b"], [b"x"]),
        ("put_batch", ["a", "b"], [b"x", b""]), ("put_batch", ["c", "c"], [b"1", b"2"]),
        ("get_batch", ["a", "b", "c", "k"]), ("put_from", "k", base, 0), ("upsert", "there", b""),
        ("batch_put_from", ["k", "d"], [base, base], [0, 5]), ("batch_put_from", [], [], []),
        ("batch_put_from", ["e", "f"], [base], [1, 1]), ("batch_get_into", ["there"], [], [10]),
        ("batch_put_from_multi_buffers", ["e", "f"], [[base], []], [[1], []]),
        ("batch_put_from_multi_buffers", ["g", "h"], [[base], [base]], [[1], [1, 1]]),
        ("batch_is_exist", "there"), ("batch_is_exist", iter(["there"])), ("batch_is_exist", []),
        ("batch_is_exist", ("there", "k", "d", "e", "f", "g", "there")), ("batch_get_buffer", []),
        ("batch_remove", [], True), ("batch_remove", ["d", "d"], 1), ("remove_by_regex", "("),
        ("register_buffer", 0, 8), ("register_buffer", base + 8, 8), ("register_buffer", 8, 0),
        ("unregister_buffer", base + 8), ("put_tensor", "t", [1, 2]),
        ("put_tensor", "t", torch.zeros(2, dtype=torch.complex64)),
        ("put_tensor", "t", torch.zeros((1,) * 9)), ("batch_put_tensor", ["t", "u"], []),
        ("put_tensor", "t", torch.ones(3, requires_grad=True)), ("get_tensor", "there"),
        ("get_tensor_into", "t", base, 100), ("put_tensor_with_tp", "t", torch.ones(3), 0, 2),
        ("put_tensor_with_tp", "t", torch.ones(4), 0, 2, 1), ("get_tensor_with_tp", "t"),
        ("pub_tensor", "v", torch.ones(1), config(preferred_segments=["a", "b"])),
        ("put", "k", b"x", config(prefer_alloc_in_same_node=True)),
        ("batch_put_from_multi_buffers", ["near"], [[base]], [[4]],
         config(prefer_alloc_in_same_node=True)),
        ("put", "k", b"x", config(soft_pin_action=api.SoftPinAction.ENABLE, soft_pin_ttl_ms=10**9)),
        ("put", "k", b"x", config(replica_num=3)), ("get_replica_desc", "k"),
        ("get_into_ranges", [base], [["there"]], [[[AREA_BYTES - 1]]], [[[0]]], [[[2]]]),
        ("get_into_ranges", [base], [["there"]], [[[0, 1]]], [[[0]]], [[[2]]]),
        ("get_into_ranges", [base], [["there", "k"]], [[[0]]], [[[0]]], [[[2]]]),
        ("get_into_ranges", [base, base], [["there"]], [[[0]]], [[[0]]], [[[2]]]),
        ("batch_get_session_start", ["there"]),
        ("batch_get_into_multi_buffer_ranges", ["there"], [[base]], [[4]], [[7]]),
        ("batch_get_into_multi_buffer_ranges", ["there"], [[base]], [[4, 4]], [[0]]),
        ("batch_get_into_multi_buffer_ranges", ["there"], [[]], [[]], [[]]),
        ("unregister_buffer", base), ("unregister_buffer", base),
        ("get_into_ranges", [base], [["there"]], [[[0]]], [[[0]]], [[[2]]]),
        ("get_into", "there", base, 10),
    ]  # fmt: skip
    for name, *arguments in calls:
        run.call(store, name, *arguments)
    run.call(run.open(segment=0, local_buffer=0), "put", "unstaged", b"x")


def types(run):
    run.record("defaults", str, config())
    fields = {"replica_num": 2, "with_hard_pin": 1, "preferred_segment": "a", "group_ids": ["g"]}
    fields |= {"preferred_segments": ["b", "c"], "data_type": api.ObjectDataType.SAMPLE}
    run.record("all set", str, config(**fields, soft_pin_ttl_ms=7))
    settings = [("soft_pin_ttl_ms", value) for value in (-1, 2**64, None)]
    for name, value in [*settings, ("replica_num", "1"), ("group_ids", None), ("no_such", 1)]:
        run.record(f"{name}={value}", setattr, config(), name, value)
    for enum in (api.SoftPinAction, api.ObjectDataType, api.ReplicaStatus):
        run.record(enum.__name__, dict, {name: int(one) for name, one in enum.__members__.items()})
    address = api.MooncakeHostMemAllocator().alloc(10_000)
    run.record("allocated", list, [address % 4096, ctypes.string_at(address, 10_000)])
    for _ in range(2):
        run.record("free", api.MooncakeHostMemAllocator().free, address)
    run.record("alloc 0", api.MooncakeHostMemAllocator().alloc, 0)
    run.record("no such NUMA node", api.bind_to_numa_node, 999)


def lifecycle(run):
    store = api.MooncakeDistributedStore()
    run.stores.append(store)
    good = {"local_hostname": "127.0.0.1", "metadata_server": run.metadata, "other": None}
    good |= {"master_server_addr": run.master, "global_segment_size": "32 mb"}
    run.call(store, "health_check")
    run.call(store, "get", "key")
    run.call(store, "setup", "127.0.0.1")
    for change in [{"local_hostname": ""}, {"metadata_server": ""}, {"protocol": "pigeon"},
                   {"local_buffer_size": "50%"}, {"local_buffer_size": 100}]:  # fmt: skip
        run.record(f"setup with {change}", api.MooncakeDistributedStore().setup, good | change)
    for _ in range(2):
        run.record("setup", store.setup, good | {"rdma_devices": "ibp6s0"})
        host, _, port = store.get_hostname().partition(":")
        run.record("name", list, [host, 12300 <= int(port) <= 14300])
        for call in [("health_check",), ("is_exist", "key"), ("put", "key", b"x"), ("close",)]:
            run.call(store, *call)
        run.call(store, "close")
        run.call(store, "health_check")

    first, second = run.open(), run.open()
    for key, owner, replicas in [
        ("first's", first, 1),
        ("second's", second, 1),
        ("both", first, 2),
    ]:
        first.put(key, b"x", config(preferred_segment=owner.get_hostname(), replica_num=replicas))
    run.call(first, "get_replica_desc", "both")
    first.close()
    run.call(second, "get_batch", ["first's", "second's", "both"])


def expiry(run):
    store, other = run.open(), run.open(segment=0)
    keys = ["read", "found", "in session", "cleared", "elsewhere"]
    store.put_batch(keys, [b"value"] * len(keys))
    other.put("other's", b"value")
    store.get("read")
    other.is_exist("found")
    store.batch_get_session_start(["in session"])
    time.sleep(SHORT_LEASE + 0.3)
    for _ in range(2):
        ranges = ([[run.base]], [[1]], [[0]])
        run.call(store, "batch_get_into_multi_buffer_ranges", ["in session"], *ranges)
    run.call(store, "batch_remove", ["read", "found"])
    run.call(store, "batch_replica_clear", ["elsewhere"], "nowhere:1")
    run.call(store, "batch_replica_clear", ["cleared", "other's", "absent"])
    run.record("own segment", store.batch_replica_clear, ["elsewhere"], store.get_hostname())
    run.call(store, "batch_is_exist", [*keys, "other's"])


def differences(run):
    """Makes the calls whose results differ. Each is listed in docs/guides/mooncake.md."""
    store, base = run.open(segment=32 * MIB), run.base
    store.put("small", b"value")
    run.record("roomy pieces", store.batch_get_into_multi_buffers, ["small"], [[base]], [[9]])
    run.record("no keys", store.get_batch, [])
    run.record("long key", store.put, "k" * 1025, b"x")
    run.record("shared file system", store.put, "dfs", b"x", config(dfs_replica_num=1))
    store.put_tensor("scalar", torch.tensor(1.0))
    run.record("scalar", lambda: list(store.get_tensor("scalar").shape))
    store.put("wide", memoryview(bytes(16)).cast("I"))
    run.record("wide items", store.get_size, "wide")

    def put_and_lease(number):
        code = store.put_from(f"large-{number}", base, AREA_BYTES)
        store.is_exist(f"large-{number}")
        return code

    run.record("all leased", min, map(put_and_lease, range(24)))


def main(scenario, master, metadata, output):
    run = Run(master, metadata)
    for part in scenario.split(","):
        if part.isdecimal():
            RandomCalls(run, int(part)).run_steps(steps=500)
        else:
            globals()[part](run)
        while run.stores:
            run.stores.pop().close()
    Path(output).write_text(json.dumps(run.log))


if __name__ == "__main__":
    main(*sys.argv[1:])
