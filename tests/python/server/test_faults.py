"""Tests nodes and clients whose processes are stopped, killed, forked or signalled."""

import random
import signal
import time
from pathlib import Path

import pytest

import tiffin
from processes import eventually, python_process, run_python

MIB = 1 << 20


def test_a_stopped_node_times_calls_out_and_a_restarted_one_is_found_again(node):
    store = tiffin.connect(node.address, timeout=0.3)
    store.put("old", b"value", timeout=30)
    node.pause()
    assert store.get("old") == b"value"  # A hit needs no round trip.
    for call in (lambda: store.put("new", b"v"), lambda: store.remove("old"), store.stats):
        with pytest.raises(tiffin.Timeout, match=r"0\.3 s"):
            call()
    with pytest.raises(tiffin.Timeout):
        tiffin.connect(node.address, timeout=0.1)
    in_flight = store.submit_put_many(["new"], [b"v"], timeout=60)

    node.kill()
    with pytest.raises(tiffin.Unavailable):
        in_flight.result()
    buffer = bytearray(b"-----")
    with pytest.raises(tiffin.Unavailable, match="tiffin serve"):
        store.get_into("old", buffer)

    node.start()
    assert store.get_into("old", buffer, timeout=30) is None
    assert store.put("new", b"fresh", timeout=30)
    assert buffer == b"-----"


def test_an_idle_client_never_answers_from_a_dead_node(node):
    store = tiffin.connect(node.address)
    store.put("key", b"old")
    with store.view("key") as data:
        node.kill()
        node.start()
        tiffin.connect(node.address).put("key", b"new")
        assert store.get("key") == b"new"
        assert data == b"old"


def test_calls_that_timed_out_leave_nothing_when_the_node_resumes(node):
    store, observer = tiffin.connect(node.address), tiffin.connect(node.address)
    store.put("key", b"v")
    node.pause()
    with pytest.raises(tiffin.Timeout):
        store.put("small", b"v", timeout=0.05)
    with pytest.raises(tiffin.Timeout):
        store.lease(["key"], ttl=3600, timeout=0.05)
    # The request overfills the socket, so the client must send the cancellation in the background.
    keys = [f"{number:01000}" for number in range(2000)]
    with pytest.raises(tiffin.Timeout):
        store.put_many(keys, [b"v"] * len(keys), timeout=0.05)
    node.resume()
    time.sleep(0.2)
    assert eventually(lambda: observer.stats()["memory_used_bytes"] == 64)
    assert (store.stats()["leases"], store.keys()) == (0, [b"key"])


def test_a_killed_client_releases_everything_but_its_hard_pins(node):
    store = tiffin.connect(node.address)
    script = """
        store = tiffin.connect(sys.argv[1])
        store.put("pinned", b"v", pin=tiffin.Pin.HARD)
        store.put("viewed", bytes(1 << 20))
        view, lease = store.view("viewed"), store.lease(["pinned"], ttl=3600)
        store.remove("viewed")
        reservation = store.reserve("half-written", 1 << 20)
        reservation.data[:4] = b"half"
        job = store.submit_wait(["never"], 3600)
        # A child that lives on must not keep its parent's connection open.
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print("holding", flush=True)
        time.sleep(3600)
    """
    with python_process(script, node.address) as client:
        assert store.stats()["memory_used_bytes"] == 2 * MIB + 64
        client.kill()
        assert eventually(lambda: store.stats()["clients"] == 1)
        stats = store.stats()
        assert (stats["memory_used_bytes"], stats["leases"], stats["waiting_calls"]) == (64, 0, 0)
        assert store.get("half-written") is None
        assert store.put("half-written", b"whole")
        assert store.get("pinned") == b"v"


def test_a_stopped_clients_memory_is_not_reused(node):
    store = tiffin.connect(node.address)
    script = """
        reservation = tiffin.connect(sys.argv[1]).reserve("slow", 32 << 20)
        print("reserved", flush=True)
        sys.stdin.readline()
        reservation.data[:] = b"s" * (32 << 20)
        print(reservation.commit(), flush=True)
    """
    with python_process(script, node.address) as client:
        client.send_signal(signal.SIGSTOP)
        store.put_many(map(str, range(128)), [b"f" * MIB] * 128)
        client.send_signal(signal.SIGCONT)
        assert client.communicate("go\n")[0] == "True\n"
    assert store.get("slow") == b"s" * (32 * MIB)
    assert set(store.get_many(map(str, range(96, 128)))) == {b"f" * MIB}


def test_no_wrong_byte_while_writers_and_the_node_are_killed(node):
    script = """
        import random
        store = tiffin.connect(sys.argv[1])
        print("writing", flush=True)
        while True:
            key, size = random.randrange(200), random.randrange(1, 2 << 20)
            store.put(str(key), bytes([(key + size) % 251]) * size, overwrite=True)
            store.get(str(random.randrange(200)))
    """
    store, generator, hits = tiffin.connect(node.address), random.Random(0), 0
    for round_number in range(12):
        with python_process(script, node.address):
            wanted = hits + generator.randrange(50, 300)
            while hits < wanted:
                key = generator.randrange(200)
                if value := store.get(str(key)):
                    assert value.count((key + len(value)) % 251) == len(value)
                    hits += 1
            if round_number % 3 == 2:
                node.kill()
                node.start()
    assert eventually(lambda: store.stats()["clients"] == 1)
    assert store.put("everything", bytes(64 * MIB))


@pytest.mark.parametrize("embedded", [False, True])
def test_a_forked_child_gets_its_own_connection_and_leaves_its_parents_references(node, embedded):
    script = """
        store = tiffin.open("64MiB") if sys.argv[2] == "True" else tiffin.connect(sys.argv[1])
        big = bytes(8 << 20)
        store.put_many(["viewed", "leased", "big"], [b"v", b"l", big])
        view, lease = store.view("viewed"), store.lease(["leased"])
        reservation, job = store.reserve("reserved", 1), store.submit_wait(["later"], 60)
        store.remove("viewed")
        if (child := os.fork()) == 0:
            for inherited in (reservation.commit, job.result):
                try:
                    inherited()
                    os._exit(1)
                except tiffin.InvalidArgument as error:
                    assert "parent process" in str(error)
            lease.release()
            assert store.get("big") == big
            assert store.submit_put_many(["from-child"], [big]).result() == [True]
            store.close()
            del view, lease, reservation, job, store
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        stats = store.stats()
        print(stats["retired_bytes"], stats["leases"], stats["reserved_bytes"], job.done())
        print(store.get("from-child") == big, reservation.commit())
    """
    assert run_python(script, node.address, embedded) == "64 1 64 False\nTrue True"


def test_forks_amid_busy_threads_do_not_deadlock(node):
    script = """
        import threading
        store, value = tiffin.connect(sys.argv[1]), bytes(4 << 20)
        def work():
            while True:
                store.submit_put_many(["key"], [value], overwrite=True).result()
                tiffin.connect(sys.argv[1]).get("key")
        store.put("key", value)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        statuses = set()
        for _ in range(40):
            if (child := os.fork()) == 0:
                os._exit(store.submit_put_many([str(os.getpid())], [value]).result() != [True])
            statuses.add(os.waitpid(child, 0)[1])
        print(statuses)
    """
    assert run_python(script, node.address) == "{0}"


def test_the_hosts_signals_are_left_alone(node):
    script = """
        import glob, re, signal
        def status(field, task="/proc/thread-self"):
            return int(re.search(field + r":\\s+(\\w+)", open(task + "/status").read())[1], 16)
        def own_state():
            standard = (1 << 31) - 1  # The C library takes the next two for itself.
            return [status(field) & standard for field in ("SigBlk", "SigIgn", "SigCgt")]

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        before = own_state()
        embedded, remote = tiffin.open("16MiB", copy_threads=2), tiffin.connect(sys.argv[1])
        embedded.submit_put_many(["key"], [bytes(8 << 20)]).result()
        while len(os.listdir("/proc/self/task")) > 5:  # Until the pre-faulting has ended.
            time.sleep(0.01)
        assert own_state() == before
        ours = set(glob.glob("/proc/self/task/*")) - {f"/proc/self/task/{os.getpid()}"}
        assert len(ours) == 4
        assert all(status("SigBlk", task) >> signal.SIGTERM - 1 & 1 for task in ours)

        reservation = remote.reserve("key", 1)
        print("ready", flush=True)
        sys.stdin.readline()
        try:
            reservation.commit()
        except tiffin.Unavailable:
            print("no SIGPIPE")
    """
    with python_process(script, node.address) as client:
        node.kill()
        assert client.communicate("go\n")[0] == "no SIGPIPE\n"


@pytest.mark.parametrize("call", ["wait(['never'], 3600)", "submit_wait(['never'], 3600).result()"])
def test_ctrl_c_interrupts_a_wait(node, call):
    script = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("waiting", flush=True)
        try:
            tiffin.connect(sys.argv[1]).{call}
        except KeyboardInterrupt:
            print("interrupted")
    """
    with python_process(script, node.address) as client, tiffin.connect(node.address) as store:
        assert eventually(lambda: store.stats()["waiting_calls"] == 1)
        client.send_signal(signal.SIGINT)
        assert client.communicate()[0] == "interrupted\n"


def test_the_interpreter_exits_cleanly_with_calls_in_progress():
    script = """
        import threading
        store = tiffin.open("16MiB")
        store.put("key", bytes(4 << 20))
        def read():
            while True:
                store.get("key")
        threading.Thread(target=read, daemon=True).start()
        threading.Thread(target=store.wait, args=(["never"], 3600), daemon=True).start()
        job, view = store.submit_wait(["never"], 3600), store.view("key")
        time.sleep(0.05)
        print("leaving")
    """
    for _ in range(5):
        assert run_python(script) == "leaving"


def test_closing_releases_descriptors_and_mappings():
    def resources():
        own = Path("/proc/self")
        return len(list((own / "fd").iterdir())), (own / "maps").read_text().count("memfd:tiffin")

    before = resources()
    for _ in range(5):
        with tiffin.open("4MiB") as store:
            store.put("key", b"v")
    assert all(after <= earlier for after, earlier in zip(resources(), before, strict=True))
