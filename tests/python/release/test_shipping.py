"""Tests the wheels that `make` builds on a host with no other libraries."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from processes import PROGRAM, ROOT, SUPPORT

# The libraries that docs/operations/installing.md requires of a host, besides those of Python.
BASE_LIBS = (
    "libc.so.6",
    "libm.so.6",
    "libresolv.so.2",
    "libgcc_s.so.1",
    "libstdc++.so.6",
    "libz.so.1",
)
BASE_LIBS += ("libssl.so.3", "libcrypto.so.3")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def wheel():
    (built,) = (ROOT / "build" / "dist").glob("tiffin-*.whl")
    return built


def install(wheel, *options):
    run(sys.executable, "-m", "pip", *options, "--no-index", "--no-compile", wheel)


def bare_host(root, *shared, libraries=BASE_LIBS):
    """Returns a command prefix that chroots to only Python, the libraries and shared folders."""
    python = Path(sys.executable).resolve()
    known = dict(re.findall(r"(\S+) \(.*\) => (\S+)", run("/sbin/ldconfig", "-p"))[::-1])
    for file in {
        python,
        *re.findall(r"(/\S+) \(0x", run("ldd", python)),
        *map(known.get, libraries),
    }:
        copy = root / Path(file).relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    script = """root=$1; shift
        until [ "$1" = -- ]; do mkdir -p "$root$1"; mount --rbind "$1" "$root$1"; shift; done
        shift; exec chroot "$root" "$@"
    """
    folders = (sysconfig.get_path("stdlib"), "/dev", "/proc", "/sys", *shared)
    return ("unshare", "--mount", "sh", "-ec", script, "sh", root, *folders, "--")


@pytest.mark.root
def test_the_wheel_serves_and_restarts_on_a_bare_host(wheel, folder):
    home = folder / "home"
    venv.create(home / "venv")
    python = home / "venv/bin/python"
    install(wheel, "--python", python, "install")
    script = shutil.copy(SUPPORT / "bare_host.py", home)
    host = bare_host(folder / "root", home)
    output = run(
        *host,
        python,
        script,
        home / "venv/bin/tiffin",
        home,
        env={"PATH": os.defpath + ":/usr/sbin"},
    )
    assert output.endswith("finished\n")


@pytest.mark.root
def test_the_mooncake_wheel_works_on_a_bare_host(wheel, folder):
    home = folder / "home"
    venv.create(home / "venv")
    python = home / "venv/bin/python"
    for each in (wheel, *wheel.parent.glob("tiffin_mooncake-*.whl")):
        install(each, "--python", python, "install", "--no-deps")
    script = """if True:
        import os, tiffin
        from mooncake.store import MooncakeDistributedStore
        with tiffin.open("1MiB") as embedded:
            os.environ["TIFFIN_MOONCAKE_ADDRESS"] = embedded.address
            store = MooncakeDistributedStore()
            assert store.setup("localhost:12345", "", 0, 1 << 20, "tcp", "", "") == 0
            assert store.put("key", b"value") == 0
            print(embedded.namespace("mooncake").get("key"))
    """
    # Python's own ctypes module needs libffi.
    host = bare_host(folder / "root", home, libraries=(*BASE_LIBS, "libffi.so.8"))
    assert run(*host, python, "-c", script, env={"PATH": os.defpath + ":/usr/sbin"}) == "b'value'\n"


def test_the_base_wheel_has_no_mooncake_code(wheel):
    archive = zipfile.ZipFile(wheel)
    (extension,) = (name for name in archive.namelist() if re.match(r"tiffin/_native.*\.so", name))
    assert b"mooncake" not in archive.read(extension).lower()


def test_the_command_finds_its_libraries_after_pip_target_and_through_a_link(wheel, folder):
    install(wheel, "install", "--target", folder / "site")
    (folder / "link").symlink_to(folder / "site/bin/tiffin")
    assert run(folder / "link", "--version") == run(PROGRAM, "--version")


def test_each_bundled_library_has_a_private_name_and_its_licence(wheel):
    archive = zipfile.ZipFile(wheel)
    libraries = [path.name for path in zipfile.Path(archive, "tiffin/libs/").iterdir()]
    assert any(name.startswith("libmicrohttpd-tiffin.so") for name in libraries)
    assert [name for name in libraries if "-tiffin.so" not in name] == []
    (readme,) = (name for name in archive.namelist() if name.endswith("third-party/README"))
    licences = zipfile.Path(archive, readme).parent
    notices = dict(re.findall(r"^(.+): (\S+\.txt);", (licences / "README").read_text(), re.M))
    for part in (*libraries, "nanobind", "robin_map", "the headers of libxxhash-dev"):
        assert b"copyright" in (licences / notices[part]).read_bytes().lower()
    assert (licences / "LGPL-2.1").exists()
