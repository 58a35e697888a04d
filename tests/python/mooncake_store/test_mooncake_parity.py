"""Runs the same calls on Mooncake's own wheel and on ours, and compares the results."""

import json
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from masters import OURS, THEIRS, Master, fetch
from processes import SUPPORT

CALLS = SUPPORT / "mooncake_calls.py"


def both(folder, scenario, lease="10m"):
    """Returns the lists of calls and results from Mooncake's wheel and from ours."""

    def run(programs):
        output = folder / f"{programs.parent.name}.json"
        with Master(f"--default_kv_lease_ttl={lease}", programs=programs) as master:
            command = [programs / "python", CALLS, scenario, master.address, master.metadata_url]
            environment = {**os.environ, "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
            subprocess.run([*command, output], env=environment, check=True)
        return json.loads(output.read_text())

    with ThreadPoolExecutor() as threads:
        return tuple(threads.map(run, (THEIRS, OURS)))


def assert_agree(theirs, ours):
    differing = [(*one, other[1]) for one, other in zip(theirs, ours, strict=True) if one != other]
    assert not differing, "\n".join(map(str, differing[:10]))


def test_seeded_call_sequences_agree(tmp_path):
    theirs, ours = both(tmp_path, "1,2,3")
    assert_agree(theirs, ours)
    assert len({call.split()[0] for call, _ in ours}) > 40
    codes = Counter(result for _, result in ours if isinstance(result, int))
    assert min(codes[code] for code in (0, 1, -600, -704, -706)) > 3


def test_bad_arguments_types_and_lifecycle_agree(tmp_path):
    assert_agree(*both(tmp_path, "bad_arguments,types,lifecycle"))


def test_calls_after_a_lease_expires_agree(tmp_path):
    assert_agree(*both(tmp_path, "expiry", lease="1s"))


def test_the_documented_differences_are_accurate(tmp_path):
    theirs, ours = map(dict, both(tmp_path, "differences"))
    assert {name: (theirs[name], ours[name]) for name in ours} == {
        "roomy pieces": ([-800], [5]),
        "no keys": (["0 bytes 00000000"], []),
        "long key": (0, -600),
        "shared file system": (-1601, -600),
        "scalar": ([1], []),
        "wide items": (4, 16),
        "all leased": (-200, -200),
    }


def test_the_metadata_ports_agree():
    def answers(programs):
        with Master(programs=programs) as master:
            url = f"{master.metadata_url}?key=a%2Fb"
            calls = [(url,), (url, "PUT", b'{"a": 1}'), (url,), (url, "DELETE"), (url, "DELETE")]
            calls += [(master.metadata_url.replace("metadata", "health"),)]
            return [fetch(*call) for call in calls], fetch(master.metadata_url)[0]

    assert answers(OURS) == answers(THEIRS)
