"""A soak client process, which makes a seeded mix of all calls and checks every byte it reads."""

import collections
import contextlib
import ctypes
import random
import time
from multiprocessing.sharedctypes import RawArray, RawValue

import blocks
import tiffin
from values import HEAD_BYTES, KEYS, MAX_BYTES, new_stamp, value_parts, verified_stamp

SHARED = "shared"  # All clients write to this namespace, so it has no minimum stamps.
PROMPTS = 200
MAX_OPEN_HANDLES = 4
CALL_WEIGHTS = {
    "put": 24,
    "reserve": 3,
    "get": 20,
    "get_into": 10,
    "view": 6,
    "lease": 5,
    "pin": 3,
    "remove": 4,
    "demote": 2,
    "cancel": 2,
    "save_chain": 5,
    "load_chain": 8,
    "flush": 0.3,
    "invalidate": 0.03,
}
COUNTERS = ("calls", "failed_calls", "bytes_put", "values_verified", "bytes_verified")
FAILURES = (tiffin.StoreFull, tiffin.Timeout, tiffin.Unavailable, tiffin.Leased)


class SharedState:
    """Memory shared with the soak driver. It has no lock, since the client may die at any time."""

    def __init__(self):
        self.counters = RawArray(ctypes.c_uint64, len(COUNTERS))
        self.pause_requested = RawValue(ctypes.c_bool, True)
        self.paused = RawValue(ctypes.c_bool, False)

    def add(self, name, amount=1):
        self.counters[COUNTERS.index(name)] += amount


class Client:
    def __init__(self, address, namespace, min_stamps, state, seed, replicas):
        """`namespace` is this client's own. `min_stamps` covers those of all clients."""
        self.store = tiffin.connect(address, timeout=2)
        self.namespace, self.min_stamps, self.state, self.replicas = (
            namespace,
            min_stamps,
            state,
            replicas,
        )
        self.random = random.Random(seed)
        self.buffer = memoryview(bytearray(MAX_BYTES))
        self.releasers = collections.deque()  # Ends each open view, lease or reservation.

    def run(self, rate):
        due = time.monotonic()
        while True:
            if self.state.pause_requested.value:
                self.pause()
            (call,) = self.random.choices(list(CALL_WEIGHTS), CALL_WEIGHTS.values())
            self.attempt(getattr(self, call))
            if len(self.releasers) > MAX_OPEN_HANDLES:
                self.attempt(self.releasers.popleft())
            due = max(due + 1 / rate, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))

    def pause(self):
        """Releases everything but stays connected, so that a leaked handle shows on the node."""
        while self.releasers:
            self.attempt(self.releasers.popleft())
        while not self.attempt(self.store.stats):
            time.sleep(0.1)
        self.state.paused.value = True
        while self.state.pause_requested.value:
            time.sleep(0.02)
        self.state.paused.value = False

    def attempt(self, call):
        self.state.add("calls")
        try:
            call()
        except FAILURES:
            self.state.add("failed_calls")
            return False
        return True

    def random_keys(self, to_write=False):
        namespace = self.random.choice(
            [SHARED, *([self.namespace] * 3 if to_write else self.min_stamps)]
        )
        keys = self.random.sample(range(KEYS), self.random.choice([1, 1, 3, 8]))
        return namespace, self.store.namespace(namespace), keys, list(map(str, keys))

    def random_size(self):
        bits = self.random.choices([(0, 12), (12, 19), (19, 23)], [48, 50, 2])[0]
        return min(MAX_BYTES, HEAD_BYTES + int(2 ** self.random.uniform(*bits)))

    def random_pin(self):
        return self.random.choices(list(tiffin.Pin), [16, 3, 1])[0]

    def checker(self, namespace, keys):
        """Call this before the read, which need not see writes that finish while it runs."""
        min_stamps = self.min_stamps.get(namespace)
        lowest = {key: min_stamps.lowest[key] if min_stamps else 0 for key in keys}

        def check(key, value):
            if isinstance(value, tiffin.Error):
                raise value
            if value is None:
                return
            stamp = verified_stamp(namespace, key, value)
            assert stamp >= lowest[key] or stamp in min_stamps.unconfirmed, (
                f"{namespace}/{key} came back"
            )
            self.state.add("values_verified")
            self.state.add("bytes_verified", len(value))

        return check

    def put(self):
        namespace, store, keys, names = self.random_keys(to_write=True)
        stamp, sizes, min_stamps = (
            new_stamp(),
            [self.random_size() for _ in keys],
            self.min_stamps[self.namespace],
        )
        overwrite = self.random.random() < 0.7
        min_stamps.begin_put(stamp)
        results = store.put_many(
            names,
            [
                value_parts(namespace, key, stamp, size)
                for key, size in zip(keys, sizes, strict=True)
            ],
            self.random_pin(),
            self.random.randint(1, self.replicas),
            overwrite,
            atomic=self.random.random() < 0.2 and sum(sizes) <= MAX_BYTES,
        )
        raise_any(results)
        min_stamps.confirm_put(stamp)
        if overwrite and namespace == self.namespace:
            min_stamps.raise_to(keys, stamp)
        self.state.add("bytes_put", sum(s for s, put in zip(sizes, results, strict=True) if put))

    def reserve(self):
        key, size = self.random.randrange(KEYS), self.random_size()
        reservation = self.store.namespace(SHARED).reserve(str(key), size, overwrite=True)

        def commit():
            with reservation:
                reservation.data[:] = b"".join(value_parts(SHARED, key, new_stamp(), size))
                reservation.commit()

        self.releasers.append(self.random.choice([commit, reservation.abort]))

    def get(self):
        namespace, store, keys, names = self.random_keys()
        check = self.checker(namespace, keys)
        for key, value in zip(keys, store.get_many(names), strict=True):
            check(key, value)

    def get_into(self):
        namespace, store, keys, _ = self.random_keys()
        self.read_into_buffer(namespace, store, keys[0])

    def read_into_buffer(self, namespace, store, key, lease=None):
        check = self.checker(namespace, [key])
        length = store.get_into(str(key), self.buffer, lease=lease)
        check(key, length and self.buffer[:length])

    def view(self):
        namespace, store, keys, names = self.random_keys()
        check, stack = self.checker(namespace, keys), contextlib.ExitStack()
        data = stack.enter_context(store.view(names[0]))
        check(keys[0], data)
        stack.callback(check, keys[0], data)
        self.releasers.append(stack.close)

    def lease(self):
        namespace, store, keys, names = self.random_keys()
        lease = store.lease(names, ttl=self.random.choice([0.05, 3600]))
        self.releasers.append(lease.release)
        self.read_into_buffer(namespace, store, keys[0], lease)

    def pin(self):
        _, store, _, names = self.random_keys()
        pin = self.random_pin()
        raise_any(store.pin_many(names, pin, pin_ttl=0.1 if pin == tiffin.Pin.SOFT else None))

    def remove(self):
        namespace, store, keys, names = self.random_keys(to_write=True)
        raise_any(store.remove_many(names, force=self.random.random() < 0.5))
        if namespace == self.namespace:
            self.min_stamps[namespace].raise_to(keys, new_stamp())

    def demote(self):
        _, store, _, names = self.random_keys()
        raise_any(store.demote(names))
        raise_any(store.prefetch(names[1:]))

    def cancel(self):
        _, store, _, names = self.random_keys()
        job = self.random.choice([store.submit_get_many, store.submit_wait])(names)
        job.wait(self.random.uniform(0, 0.002))
        job.cancel()

    def save_chain(self):
        number, count = self.random.randrange(PROMPTS), self.random.randint(1, 24)
        blocks.save(self.store.namespace(SHARED), number, count)

    def load_chain(self):
        hit = blocks.load(self.store.namespace(SHARED), self.random.randrange(PROMPTS), 24)
        self.state.add("values_verified", hit)
        self.state.add("bytes_verified", hit * blocks.PAGE_BYTES)

    def flush(self):
        self.store.flush()

    def invalidate(self):
        namespace, store, _, _ = self.random_keys(to_write=True)
        store.invalidate()
        if namespace == self.namespace:
            self.min_stamps[namespace].raise_to(range(KEYS), new_stamp())


def raise_any(results):
    for result in results:
        if isinstance(result, tiffin.Error):
            raise result
    return results


def run_client(rate, *arguments):
    while True:
        with contextlib.suppress(*FAILURES):  # The node may be down.
            Client(*arguments).run(rate)
        time.sleep(0.05)
