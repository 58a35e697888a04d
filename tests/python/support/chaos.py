"""Makes random calls to a cluster, records them and its outages, and reports on that history."""

import contextlib
import itertools
import random
import subprocess
import time
from functools import partial

import history
import tiffin
from clusters import LIVENESS
from history import Call, Outage
from processes import PROGRAM

TIMEOUT = 0.5
_HOT_KEYS = 12
_CALLS_PER_NEW_KEY = 16
_RECENT_KEYS = 8
# A node reports that it is fenced for the last 20% of `--liveness` before it can be removed. So it
# stayed a member between two reports of good health that are closer together than that.
_MAX_SECONDS_UNSEEN = 0.15 * LIVENESS


class Recorder:
    def __init__(self, cluster):
        self.calls, self.outages = [], []
        self._cluster = cluster
        self._values = itertools.count()
        self._last_healthy = [time.monotonic()] * len(cluster.nodes)

    def loops(self, generator):
        """Returns the functions to repeat: for each node, three clients and a health check."""
        nodes, local = self._cluster.nodes, self._cluster.stores
        remote = [tiffin.connect(f"tcp://{node.listen}", insecure=True) for node in nodes]
        clients = [
            partial(self._random_call, store, random.Random(generator.random()))
            for store in (*local, *local, *remote)
        ]
        return clients + [partial(self._check_health, number) for number in range(len(nodes))]

    def kill(self, number):
        start = time.monotonic()
        self._cluster.nodes[number].kill()
        self.outages.append(Outage(number, start, time.monotonic(), is_crash=True))

    def read_every_key(self):
        """Makes the final gets, through each node. The loops must have stopped."""
        now = time.monotonic()
        self.outages += [Outage(node, seen, now) for node, seen in enumerate(self._last_healthy)]
        keys = sorted({call.key for call in self.calls})
        for store in self._cluster.stores:
            start = time.monotonic()
            values = store.get_many(keys)
            end = time.monotonic()
            for key, value in zip(keys, values, strict=True):
                assert not isinstance(value, tiffin.Error), (key, value)
                self.calls.append(Call(key, "final get", _stamp_of(value), start, end, True))

    def report(self):
        hidden = {key for node in self._cluster.nodes for key in _hidden_keys(node)}
        lookups = history.lookups(self.calls, self.outages, hidden)
        final = [lookup for lookup in lookups if lookup.call.kind == "final get"]
        violations = history.violations(self.calls, self.outages, hidden)
        timed = [call for call in self.calls if call.kind != "final get"]
        return {
            "violations": violations[:5],
            "hits": sum(call.kind == "get" and call.value is not None for call in timed),
            "writes": sum(call.kind != "get" and call.outcome is True for call in timed),
            "failures": sum(call.outcome is None for call in timed),
            "longest_seconds": max(call.end - call.start for call in timed),
            "guaranteed_lookups": sum(lookup.is_guaranteed for lookup in lookups),
            "guaranteed_final_gets": sum(lookup.is_guaranteed for lookup in final),
            "puts_ever_missed": len(history.lost_puts(lookups)),
            "puts_lost": sum(put.key not in hidden for put in history.lost_puts(final)),
            "hidden_keys": len(hidden),
        }

    def _random_key(self, kind, generator):
        """Half of the calls race for a few keys, and the others move on to new keys.

        A remove that raises may take effect at any later time, and so excuses every later miss of
        its key. Only keys that are written for a short while can therefore show a loss.
        """
        if generator.random() < 0.5:
            return f"hot-{generator.randrange(_HOT_KEYS)}"
        newest = _RECENT_KEYS + len(self.calls) // _CALLS_PER_NEW_KEY
        reach = newest if kind == "get" and generator.random() < 0.5 else _RECENT_KEYS
        return f"key-{newest - generator.randrange(reach)}"

    def _random_call(self, store, generator):
        kind = generator.choice(["get"] * 6 + ["put", "overwrite", "overwrite", "remove"])
        key, stamp, outcome = self._random_key(kind, generator), None, None
        is_hard_pin, replicas = generator.random() < 0.7, generator.choice([1, 2, 2])
        start = time.monotonic()
        with contextlib.suppress(tiffin.Unavailable, tiffin.Timeout):
            if kind == "get":
                stamp = _stamp_of(store.get(key, timeout=TIMEOUT))
                outcome = True
            elif kind == "remove":
                outcome = store.remove(key, timeout=TIMEOUT)
            else:
                stamp = b"%d*%d," % (next(self._values), generator.choice([1, 2500]))
                pin = tiffin.Pin.HARD if is_hard_pin else tiffin.Pin.NONE
                outcome = store.put(
                    key, _value_of(stamp), pin, replicas, kind == "overwrite", timeout=TIMEOUT
                )
        options = (is_hard_pin, replicas) if kind in history.PUTS else ()
        self.calls.append(Call(key, kind, stamp, start, time.monotonic(), outcome, *options))
        time.sleep(0.004)

    def _check_health(self, number):
        asked = time.monotonic()
        with contextlib.suppress(tiffin.Unavailable, tiffin.Timeout):
            stats = self._cluster.stores[number].stats(timeout=TIMEOUT)
            if stats["cluster_health"] in ("ok", "settling"):
                if (now := time.monotonic()) - self._last_healthy[number] > _MAX_SECONDS_UNSEEN:
                    self.outages.append(Outage(number, self._last_healthy[number], now))
                self._last_healthy[number] = asked
        time.sleep(0.05)


def _value_of(stamp):
    """A stamp has a unique number, and says how many times its value repeats it."""
    return stamp * int(stamp[:-1].partition(b"*")[2])


def _stamp_of(value):
    """Returns the stamp of a value that is exact, so that the history stays short."""
    if value is None:
        return None
    stamp = value[: value.find(b",") + 1]
    assert value == _value_of(stamp), f"a read returned bytes that no put wrote: {value[:100]}"
    return stamp


def _hidden_keys(node):
    listing = subprocess.check_output([PROGRAM, "hidden", "list", "--socket", node.address])
    return [line.split()[-1] for line in listing.decode().splitlines()]
