"""One client process: a seeded mix of all calls, which checks every byte that it reads."""

import collections
import contextlib
import ctypes
import random
import time
from multiprocessing.sharedctypes import RawArray, RawValue

import blocks
import tiffin
from values import HEAD_BYTES, KEYS, MAX_BYTES, new_stamp, pieces, verified_stamp

SHARED = "shared"  # All write here, so its values have no floors.
PROMPTS = 200
OPEN_HOLDS = 4
CALLS = {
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
TALLIES = ("calls", "failed_calls", "bytes_put", "values_verified", "bytes_verified")
FAILURES = (tiffin.StoreFull, tiffin.Timeout, tiffin.Unavailable, tiffin.Leased)


class Desk:
    """What a client shares with the soak. It has no lock, since the client may die at any time."""

    def __init__(self):
        self.tallies = RawArray(ctypes.c_uint64, len(TALLIES))
        self.asked_to_rest = RawValue(ctypes.c_bool, True)
        self.resting = RawValue(ctypes.c_bool, False)

    def add(self, name, amount=1):
        self.tallies[TALLIES.index(name)] += amount


class Client:
    def __init__(self, address, space, floors, desk, seed, replicas):
        """`floors` has those of each client's namespace, and `space` is this one's."""
        self.store = tiffin.connect(address, timeout=2)
        self.space, self.floors, self.desk, self.replicas = space, floors, desk, replicas
        self.random = random.Random(seed)
        self.buffer = memoryview(bytearray(MAX_BYTES))
        self.holds = collections.deque()  # A function that ends each.

    def run(self, pace):
        due = time.monotonic()
        while True:
            if self.desk.asked_to_rest.value:
                self.rest()
            (call,) = self.random.choices(list(CALLS), CALLS.values())
            self.attempt(getattr(self, call))
            if len(self.holds) > OPEN_HOLDS:
                self.attempt(self.holds.popleft())
            due = max(due + 1 / pace, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))

    def rest(self):
        """Lets go of everything, but stays connected: a hold that it has lost then shows."""
        while self.holds:
            self.attempt(self.holds.popleft())
        while not self.attempt(self.store.stats):
            time.sleep(0.1)
        self.desk.resting.value = True
        while self.desk.asked_to_rest.value:
            time.sleep(0.02)
        self.desk.resting.value = False

    def attempt(self, call):
        self.desk.add("calls")
        try:
            call()
        except FAILURES:
            self.desk.add("failed_calls")
            return False
        return True

    def some_keys(self, to_write=False):
        space = self.random.choice([SHARED, *([self.space] * 3 if to_write else self.floors)])
        keys = self.random.sample(range(KEYS), self.random.choice([1, 1, 3, 8]))
        return space, self.store.namespace(space), keys, list(map(str, keys))

    def some_size(self):
        bits = self.random.choices([(0, 12), (12, 19), (19, 23)], [48, 50, 2])[0]
        return min(MAX_BYTES, HEAD_BYTES + int(2 ** self.random.uniform(*bits)))

    def some_pin(self):
        return self.random.choices(list(tiffin.Pin), [16, 3, 1])[0]

    def checker(self, space, keys):
        """Made before a read: a write that ends during it does not bind it."""
        floors = self.floors.get(space)
        lowest = {key: floors.lowest[key] if floors else 0 for key in keys}

        def check(key, value):
            if isinstance(value, tiffin.Error):
                raise value
            if value is None:
                return
            stamp = verified_stamp(space, key, value)
            assert stamp >= lowest[key] or stamp in floors.doubts, f"{space}/{key} came back"
            self.desk.add("values_verified")
            self.desk.add("bytes_verified", len(value))

        return check

    def put(self):
        space, store, keys, names = self.some_keys(to_write=True)
        stamp, sizes, floors = (
            new_stamp(),
            [self.some_size() for _ in keys],
            self.floors[self.space],
        )
        overwrite = self.random.random() < 0.7
        floors.doubt(stamp)
        results = store.put_many(
            names,
            [pieces(space, key, stamp, size) for key, size in zip(keys, sizes, strict=True)],
            self.some_pin(),
            self.random.randint(1, self.replicas),
            overwrite,
            atomic=self.random.random() < 0.2 and sum(sizes) <= MAX_BYTES,
        )
        raise_any(results)
        floors.settle(stamp)
        if overwrite and space == self.space:
            floors.lift(keys, stamp)
        self.desk.add("bytes_put", sum(s for s, put in zip(sizes, results, strict=True) if put))

    def reserve(self):
        key, size = self.random.randrange(KEYS), self.some_size()
        reservation = self.store.namespace(SHARED).reserve(str(key), size, overwrite=True)

        def commit():
            with reservation:
                reservation.data[:] = b"".join(pieces(SHARED, key, new_stamp(), size))
                reservation.commit()

        self.holds.append(self.random.choice([commit, reservation.abort]))

    def get(self):
        space, store, keys, names = self.some_keys()
        check = self.checker(space, keys)
        for key, value in zip(keys, store.get_many(names), strict=True):
            check(key, value)

    def get_into(self):
        space, store, keys, _ = self.some_keys()
        self.read_into_buffer(space, store, keys[0])

    def read_into_buffer(self, space, store, key, lease=None):
        check = self.checker(space, [key])
        length = store.get_into(str(key), self.buffer, lease=lease)
        check(key, length and self.buffer[:length])

    def view(self):
        space, store, keys, names = self.some_keys()
        check, stack = self.checker(space, keys), contextlib.ExitStack()
        data = stack.enter_context(store.view(names[0]))
        check(keys[0], data)
        stack.callback(check, keys[0], data)
        self.holds.append(stack.close)

    def lease(self):
        space, store, keys, names = self.some_keys()
        lease = store.lease(names, ttl=self.random.choice([0.05, 3600]))
        self.holds.append(lease.release)
        self.read_into_buffer(space, store, keys[0], lease)

    def pin(self):
        _, store, _, names = self.some_keys()
        pin = self.some_pin()
        raise_any(store.pin_many(names, pin, pin_ttl=0.1 if pin == tiffin.Pin.SOFT else None))

    def remove(self):
        space, store, keys, names = self.some_keys(to_write=True)
        raise_any(store.remove_many(names, force=self.random.random() < 0.5))
        if space == self.space:
            self.floors[space].lift(keys, new_stamp())

    def demote(self):
        _, store, _, names = self.some_keys()
        raise_any(store.demote(names))
        raise_any(store.prefetch(names[1:]))

    def cancel(self):
        _, store, _, names = self.some_keys()
        job = self.random.choice([store.submit_get_many, store.submit_wait])(names)
        job.wait(self.random.uniform(0, 0.002))
        job.cancel()

    def save_chain(self):
        number, count = self.random.randrange(PROMPTS), self.random.randint(1, 24)
        blocks.save(self.store.namespace(SHARED), number, count)

    def load_chain(self):
        hit = blocks.load(self.store.namespace(SHARED), self.random.randrange(PROMPTS), 24)
        self.desk.add("values_verified", hit)
        self.desk.add("bytes_verified", hit * blocks.PAGE_BYTES)

    def flush(self):
        self.store.flush()

    def invalidate(self):
        space, store, _, _ = self.some_keys(to_write=True)
        store.invalidate()
        if space == self.space:
            self.floors[space].lift(range(KEYS), new_stamp())


def raise_any(results):
    for result in results:
        if isinstance(result, tiffin.Error):
            raise result
    return results


def work(pace, *arguments):
    while True:
        with contextlib.suppress(*FAILURES):  # Its node may be down.
            Client(*arguments).run(pace)
        time.sleep(0.05)
