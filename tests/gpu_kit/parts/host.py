"""Describes the host, and names each kernel feature that Tiffin uses and this kernel lacks."""

import ctypes
import fcntl
import mmap
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

from gpu_kit.harness import Harness
from gpu_kit.paged_cache import GIB, MIB
from tiffin.bench.figures import describe_machine

_libc = ctypes.CDLL(None, use_errno=True)
_SYSTEM_CALLS = {
    "x86_64": {"get_mempolicy": 239, "get_robust_list": 274, "io_uring_setup": 425, "pidfd": 434},
    "aarch64": {"get_mempolicy": 236, "get_robust_list": 100, "io_uring_setup": 425, "pidfd": 434},
}
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_FUTURE_WRITE = 0x10
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _system_call(name: str, *arguments: object) -> None:
    _checked(_libc.syscall(_SYSTEM_CALLS[platform.machine()][name], *arguments))


def _memfd() -> int:
    # A Python that was built for an old glibc, as conda's is, has no os.memfd_create.
    descriptor: int = _libc.memfd_create(b"probe", _MFD_ALLOW_SEALING)
    _checked(descriptor)
    os.ftruncate(descriptor, 2 * MIB)
    return descriptor


def _collapse() -> None:
    """The mapping must be aligned like a huge page, so it replaces part of a larger one."""
    with mmap.mmap(-1, 4 * MIB) as padded:
        address = ctypes.addressof(ctypes.c_char.from_buffer(padded))
        start, size = ctypes.c_void_p(address + -address % (2 * MIB)), ctypes.c_size_t(2 * MIB)
        map_fixed, access = 0x10, mmap.PROT_READ | mmap.PROT_WRITE
        _libc.mmap(start, size, access, mmap.MAP_SHARED | map_fixed, _memfd(), ctypes.c_long(0))
        ctypes.memset(start, 1, 1)
        _checked(_libc.madvise(start, size, _MADV_COLLAPSE))


def _features(folder: Path) -> dict[str, tuple[Callable[[], object], str | None]]:
    """Map each feature to a probe that raises OSError, and the effect of its absence.

    An effect of None means that Tiffin cannot run.
    """
    file, scratch, zero = folder / "probe", ctypes.create_string_buffer(256), ctypes.c_long(0)
    file.touch()
    return {
        "memfd_create": (_memfd, None),
        "F_SEAL_FUTURE_WRITE": (
            lambda: fcntl.fcntl(_memfd(), _F_ADD_SEALS, _F_SEAL_FUTURE_WRITE),
            None,
        ),
        "MADV_POPULATE_WRITE": (
            lambda: mmap.mmap(_memfd(), 0).madvise(_MADV_POPULATE_WRITE),
            "the arena is faulted in page by page",
        ),
        "MADV_COLLAPSE": (_collapse, "the arena has small pages, unless shmem_enabled allows huge"),
        "get_robust_list": (
            lambda: _system_call("get_robust_list", zero, scratch, scratch),
            "each read asks the socket whether the node lives",
        ),
        "get_mempolicy": (
            lambda: _system_call("get_mempolicy", zero, zero, zero, zero, zero),
            "the arena has one segment",
        ),
        "io_uring_setup": (
            lambda: _system_call("io_uring_setup", 1, ctypes.create_string_buffer(256)),
            "the disk tier uses threads",
        ),
        "pidfd_open": (
            lambda: _system_call("pidfd", os.getpid(), 0),
            "a killed client's reservations are reused after a delay",
        ),
        "O_DIRECT": (
            lambda: os.open(file, os.O_RDONLY | os.O_DIRECT),
            "the disk tier uses the page cache",
        ),
    }


def run(harness: Harness) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    harness.info(
        "host", f"{describe_machine()}, {memory / GIB:.0f} GiB, Linux {platform.release()}"
    )
    harness.info("Python", f"{platform.python_version()}, torch {torch.__version__}")
    for name, (probe, consequence) in _features(harness.folder).items():
        try:
            probe()
            harness.info(name, "present")
        except OSError as error:
            harness.info(
                name, f"missing ({error.strerror}), so {consequence or 'Tiffin cannot run'}"
            )
            if consequence is None:
                harness.check(f"the kernel has {name}", False)
    if harness.is_real:
        harness.check("PyTorch sees a GPU", torch.cuda.is_available())
        harness.info("GPU", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
