"""Tests the disk tier with real node processes: restarts, kills, kernel errors and old formats."""

import contextlib
import ctypes
import errno
import hashlib
import inspect
import os
import platform
import random
import resource
import struct
import subprocess
import tarfile
import textwrap
import time
from pathlib import Path

import pytest

import tiffin
from processes import PROGRAM, Node, eventually, python_process
from stamped import content
from tiffin.hf import CachedModel
from tiny_models import tiny, tokens

MIB = 1 << 20


def disk_node(folder, *flags, size="64MiB", **options):
    disk = ("--disk", folder / "disk", "--disk-size", size)
    return Node(folder / "socket", "--memory", "4MiB", *disk, *flags, **options)


def value(number, size=100_000):
    return random.Random(number).randbytes(size)


def check(folder):
    return subprocess.run([PROGRAM, "check", folder], capture_output=True, text=True)


def test_an_embedded_store_on_several_drives_survives_a_restart(folder):
    settings = {
        "memory": "1MiB",
        "disk": [folder / "a", folder / "b"],
        "disk_size": ["8MiB", 1 << 23],
    }
    keys = [str(number) for number in range(100)]
    with tiffin.open(**settings) as store:
        assert all(store.put_many(keys, map(value, range(100))))
    with tiffin.open(**settings) as store:
        assert store.get_many(keys) == [value(number) for number in range(100)]
        assert store.submit_demote(["99", "absent"]).result() == [True, False]
        assert store.prefetch(["99", "absent"]) == [True, False]
        store.submit_flush().result()
        assert store.stats()["disk_used_bytes"] > 100 * 100_000


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"disk": "cache"}, "together"),
        ({"disk_admission": "some"}, "give adaptive or all"),
        ({"disk_compression": "zstd"}, "give True or False"),
        ({"disk_size": "1GiB"}, "together"),
        ({"disk": ["a", "b"], "disk_size": ["1GiB"]}, "once for each"),
        ({"disk": "cache", "disk_size": 100}, "with a unit"),
        ({"disk": "/dev/null/cache", "disk_size": "1GiB"}, "cannot make the folder"),
        ({"disk": "cache", "disk_size": "1GiB", "disk_io": "fast"}, "auto, threads or buffered"),
        ({"disk": ["cache", "./cache/"], "disk_size": "1MiB"}, "twice"),
    ],
)
def test_bad_settings_name_their_cause(folder, monkeypatch, settings, cause):
    monkeypatch.chdir(folder)
    with pytest.raises(tiffin.InvalidArgument, match=cause):
        tiffin.open("1MiB", **settings)


def test_sigterm_flushes_and_check_reports_corruption(folder):
    with disk_node(folder) as node:
        tiffin.connect(node.address).put_many(["first", "second"], [value(1), value(2)])
        assert f"pid {node.process.pid}" in check(folder / "disk").stderr
        node.process.terminate()
        assert node.process.wait() == 0
    intact = check(folder / "disk")
    assert (intact.returncode, intact.stdout[:10]) == (0, "2 objects,")
    assert "100%" in intact.stderr

    payloads = folder / "disk" / "tiffin.payloads"
    payloads.write_bytes(payloads.read_bytes().replace(value(2)[:16], bytes(16)))
    corrupt = check(folder / "disk")
    assert (corrupt.returncode, corrupt.stdout.splitlines()[0]) == (1, "damaged: second")
    assert "holds no store" in check(folder).stderr


def test_a_model_skips_its_prefill_after_the_node_was_killed(folder):
    model, prompt = tiny(), tokens(200)
    with disk_node(folder) as node:
        store = tiffin.connect(node.address)
        cached = CachedModel(model, store)
        expected = cached.generate(prompt, max_new_tokens=8)
        store.flush()
        node.kill()
        node.start()
        assert cached.generate(prompt, max_new_tokens=8).equal(expected)
        assert cached.last.reused_tokens == 192
        # The match reads ahead, so the load may find the blocks in memory.
        assert [store.stats()[name] for name in ("promotions", "hits")] == [2 * 12, 2 * 12]


def test_a_match_starts_the_read_ahead(folder):
    layout = tiffin.kv.Layout("model", [tiffin.kv.Group("kv", [0], "uint8", [4096])])
    prompt = tiffin.kv.Prompt(layout, range(64))
    with tiffin.open("1MiB", folder, "4MiB") as store:
        store.blocks().put_many(prompt.keys(), [bytes(4096)] * 4)
        assert all(store.blocks().demote(prompt.keys()))
        assert tiffin.kv.Cache(store).match(prompt) == 64
        assert eventually(lambda: store.stats()["promotions"] == 4)


def blocking_system_call(system_call, error, argument=None, position=1):
    """Returns a preexec_fn that installs a seccomp filter to fail the call, as a container may."""
    load, skip_unless, ret = 0x20, 0x15, 0x06
    steps = [(load, 0, 0, 0), (skip_unless, 0, 1 if argument is None else 3, system_call)]
    if argument is not None:
        steps += [(load, 0, 0, 16 + 8 * position), (skip_unless, 0, 1, argument)]
    steps += [(ret, 0, 0, 0x50000 | error), (ret, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl

    def install():
        no_new_privileges, seccomp, filter_mode = 38, 22, 2
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        assert prctl(no_new_privileges, 1, 0, 0, 0) == prctl(seccomp, filter_mode, program) == 0

    return install


URING_SETUP, URING_ENTER, URING_WAIT, F_SETFL = 425, 426, 1, 4
FCNTL = {"x86_64": 72, "aarch64": 25}[platform.machine()]


@pytest.mark.parametrize(
    ("blocked_call", "expected_io"),
    [
        ((URING_SETUP, errno.EPERM), "threads (cannot set up io_uring: Operation not permitted)"),
        ((URING_SETUP, errno.ENOSYS), "threads (cannot set up io_uring: Function not implemented)"),
        ((URING_SETUP, errno.ENOMEM), "threads (cannot set up io_uring: Cannot allocate memory)"),
        ((URING_ENTER, errno.EPERM), "threads (cannot "),
        # The start-up probe of io_uring succeeds, but every later wait on it fails.
        ((URING_ENTER, errno.EPERM, URING_WAIT, 3), "io_uring"),
        ((FCNTL, errno.EINVAL, F_SETFL), ", buffered"),
    ],
)
def test_a_blocked_system_call_falls_back_and_stats_report_it(folder, blocked_call, expected_io):
    keys, values = [str(number) for number in range(100)], [value(number) for number in range(100)]
    with disk_node(folder, preexec_fn=blocking_system_call(*blocked_call)) as node:
        store = tiffin.connect(node.address)
        assert expected_io in store.stats()["disk_io"]
        store.put_many(keys, values)
        store.flush()
        node.kill()
        node.start()
        assert store.get_many(keys) == values


def test_the_node_keeps_serving_after_write_errors(folder):
    with disk_node(folder) as node:
        store = tiffin.connect(node.address)
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
        assert all(store.put_many(map(str, range(200)), map(value, range(200))))
        with pytest.raises(tiffin.Unavailable, match="a write failed"):
            store.flush()
        assert store.stats()["disk_errors"] > 0
        assert (store.get("0"), store.get("199")) == (value(0), value(199))


# Half of the values are text, which shrinks when it is compressed.
def stamped_value(stamp):
    noise = content(stamp)
    return noise.hex().encode()[: len(noise)] if stamp % 2 else noise


# Runs random operations until the node dies. It logs each one before the call, and "done" after.
WRITER = f"""
    import random
    from stamped import content
{textwrap.indent(inspect.getsource(stamped_value), "    ")}
    generator, store = random.Random(int(sys.argv[2])), tiffin.connect(sys.argv[1], timeout=60)
    log = open(sys.argv[3], "w", buffering=1)
    print("writing", flush=True)
    try:
        for stamp in range(int(sys.argv[2]) << 20, 1 << 62):
            namespace, key = generator.choice("ab"), generator.randrange(150)
            choice = generator.random()
            action = "put" if choice < 0.75 else "remove" if choice < 0.93 else "flush"
            action = "invalidate" if choice > 0.997 else action
            print(action, namespace, key, stamp, file=log)
            scoped = store.namespace(namespace)
            if action == "put":
                pin = tiffin.Pin.HARD if key % 10 == 0 else tiffin.Pin.NONE
                scoped.put(str(key), stamped_value(stamp), pin, overwrite=True)
            elif action == "remove":
                scoped.remove(str(key))
            else:
                getattr(scoped, action)()
            print("done", file=log)
            scoped.get(str(generator.randrange(150)))
    except tiffin.Unavailable:
        pass
"""


def apply_log(log, allowed, durable):
    """Applies the log to `allowed` (each key's possible stamps) and `durable` (flushed keys)."""
    lines = log.read_text().splitlines()
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if line == "done":
            continue
        (action, namespace, key, stamp), done = line.split(), following == "done"
        if action == "flush":
            durable.update(key for key, stamps in allowed.items() if stamps and done)
            continue
        namespace_keys = [name for name in allowed if name[0] == namespace]
        for name in namespace_keys if action == "invalidate" else [(namespace, key)]:
            if action != "put":
                durable.discard(name)
            earlier = set() if done else allowed.get(name, set())
            allowed[name] = earlier | ({int(stamp)} if action == "put" else set())


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("--disk-io=auto", 64),
        ("--disk-io=auto", 4),
        ("--disk-io=threads --disk-compression", 64),
        ("--disk-io=buffered", 4),
        ("--disk-compression", 4),
    ],
)
def test_sigkill_under_load_loses_no_flushed_key_and_resurrects_none(folder, flags, size):
    """A 4 MiB disk is always full, so only hard pins must survive. On 64 MiB every key must."""
    rounds = int(os.environ.get("TIFFIN_KILL_ROUNDS", "12"))
    generator, allowed, durable, verified = random.Random(size), {}, set(), 0
    with disk_node(folder, *flags.split(), size=f"{size}MiB") as node:
        store = tiffin.connect(node.address, timeout=60)
        for seed in range(rounds):
            with python_process(WRITER, node.address, seed, folder / "log") as writer:
                time.sleep(generator.uniform(0.02, 0.25))
                node.kill()
                assert writer.wait() == 0
            apply_log(folder / "log", allowed, durable)
            node.start()
            assert store.stats()["disk_used_bytes"] <= size * MIB
            for (namespace, key), stamps in allowed.items():
                found = store.namespace(namespace).get(key)
                required = (namespace, key) in durable and (size == 64 or int(key) % 10 == 0)
                assert found or not required, f"round {seed} lost {namespace}/{key}"
                stamps &= {stamp for stamp in stamps if stamped_value(stamp) == found}
                assert stamps or not found, f"round {seed}: {namespace}/{key} is wrong or came back"
                verified += bool(found and required)
    assert verified > rounds


def unpack(fixture, folder):
    with tarfile.open(Path(__file__).parents[2] / "fixtures" / f"{fixture}.tar.xz") as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())


def disk_command(*arguments):
    subprocess.run([PROGRAM, "disk", *arguments], check=True, capture_output=True)


def assert_opens_intact(drives):
    expected = {str(number): bytes([number]) * 100_000 for number in range(30)}
    expected |= {"7": None, "8": b"new"}
    with tiffin.open("8MiB", drives, "4MiB") as store:
        assert store.get_many(expected) == list(expected.values())
        assert store.namespace("tenant").get("small") == b"value"
        assert [store.stats()[name] for name in ("hard_pinned_objects", "disk_errors")] == [29, 0]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_drive_sets_and_cluster_drives_of_each_format_open_intact(folder, version):
    unpack(f"format-{version}-sets", folder)
    pair, member = [folder / "a", folder / "b"], folder / "m"
    assert f"format {version}" in check(member).stdout
    for _ in range(2):
        assert_opens_intact(pair)
    assert "format 3; one of 2 in the set" in check(pair[0]).stdout
    with pytest.raises(tiffin.Unavailable, match="1 of this node's 2 drives is missing"):
        tiffin.open("8MiB", pair[0], "4MiB")

    with pytest.raises(tiffin.InvalidArgument, match="tiffin disk detach"):
        tiffin.open("8MiB", member, "4MiB")
    disk_command("detach", member)
    assert_opens_intact(member)


@pytest.mark.root
def test_start_up_fails_on_an_unmounted_drive_until_disk_accept(folder):
    drive, mount = folder / "elsewhere" / "drive", folder / "mount"
    drive.mkdir(parents=True)
    mount.mkdir()

    @contextlib.contextmanager
    def mounted():
        subprocess.run(["mount", "--bind", drive, mount], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", mount], check=True)

    with mounted(), tiffin.open("1MiB", mount / "tiffin", "1MiB") as store:
        store.put("key", b"value")
    with pytest.raises(tiffin.Unavailable, match="is not mounted at"):
        tiffin.open("1MiB", mount / "tiffin", "1MiB")
    assert list(mount.iterdir()) == []
    with mounted(), tiffin.open("1MiB", mount / "tiffin", "1MiB") as store:
        assert store.get("key") == b"value"
    disk_command("accept", mount / "tiffin")
    with tiffin.open("1MiB", mount / "tiffin", "1MiB") as store:
        assert store.keys() == []


def test_the_disk_tier_works_without_a_state_folder(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null/state")
    for stored in (True, False):
        with tiffin.open("1MiB", folder, "1MiB") as store:
            assert store.put("key", b"value") == stored


def test_a_store_of_format_1_opens_intact(folder):
    unpack("format-1", folder)
    assert check(folder).returncode == 0
    with tiffin.open("1MiB", folder, "1MiB") as store:
        assert sorted(store.keys()) == [b"group-a", b"group-b", b"k" * 1024, b"pinned", b"replaced"]
        assert store.get_many(["group-a", "group-b", "k" * 1024, "replaced"]) == [
            b"a",
            b"b",
            b"long",
            b"new",
        ]
        assert store.get("pinned") == bytes(range(256)) * 40 + b"!"
        assert store.namespace("invalidated").keys() == []
        blocks = store.namespace("tenant").blocks()
        assert blocks.get("child") == b"c" * 3000
        stats = store.stats()
        assert (stats["objects"], stats["hard_pinned_objects"], stats["disk_errors"]) == (7, 2, 0)
        # These puts fill the disk. The parent survives only because its child is pinned.
        store.put_many(map(str, range(100)), map(value, range(100)))
        assert (blocks.get("parent"), store.get("replaced")) == (b"p" * 3000, None)


def test_compressed_values_of_format_3_open_intact(folder):
    """The fixture has every coding of a plane and every element size."""
    digests = {
        "two chunks": "a24381a7fb6024ed",
        "float32": "dc83425c49f6ab94",
        "float16": "bf63059ce80aaa1b",
        "int64": "da68c1d8e90a2f63",
        "text": "a6bfc4e940e906d9",
    }
    unpack("format-3", folder)
    assert "5 of them are compressed, which saves 271.8 KiB" in check(folder).stdout
    with tiffin.open("1MiB", folder, "1MiB") as store:
        assert {key: hashlib.sha256(store.get(key)).hexdigest()[:16] for key in digests} == digests


@pytest.mark.root
def test_flush_succeeds_on_a_full_ext4_file_system(folder):
    image, mount = folder / "image", folder / "mount"
    mount.mkdir()
    with image.open("wb") as file:
        file.truncate(64 * MIB)
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, mount], check=True)

    def fill():
        with (mount / "filler").open("ab") as filler:
            for step in (MIB, 4096):
                with contextlib.suppress(OSError):
                    while True:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, step)

    # The records of the small values outgrow their share, and a flush erases the removed values.
    small = [f"small-{number}" for number in range(5000)]
    large = [f"large-{number}" for number in range(200)]
    try:
        with tiffin.open("8MiB", mount / "tiffin", "16MiB") as store:
            fill()
            store.put_many(small, [value(0, 100)] * len(small), pin=tiffin.Pin.HARD)
            for round_number in range(3):
                store.put_many(large, [value(round_number, 65536)] * len(large))
                store.flush()
                store.remove_many(large[::2])
                store.flush()
                fill()
            assert store.stats()["disk_errors"] == 0
        with tiffin.open("8MiB", mount / "tiffin", "16MiB") as store:
            assert store.get_many(small) == [value(0, 100)] * len(small)
            store.put_many(large, [value(0, 65536)] * len(large))
            store.flush()
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


def test_a_value_that_is_corrupt_on_the_local_disk_is_read_from_a_replica(cluster):
    local, _ = cluster.start(2, disk="8MiB")
    local.put("key", value(1), tiffin.Pin.HARD, replicas=2)
    local.flush()
    assert local.demote(["key"]) == [True]
    with (cluster.folder / "disk-0" / "tiffin.payloads").open("r+b") as payloads:
        payloads.seek(payloads.read().index(value(1)))
        payloads.write(b"damage")
    assert local.get("key") == value(1)
    assert local.stats()["disk_errors"] == 1
