"""Implements Mooncake's allocator of host memory, which callers use for their own buffers."""

import ctypes
import mmap

from tiffin_mooncake.client.arguments import size_argument

# Keyed by address. As in Mooncake, allocations outlive the allocator that made them.
_allocations: dict[int, mmap.mmap] = {}


class MooncakeHostMemAllocator:
    def alloc(self, size: int) -> int:
        """Return the address of `size` bytes of zeroed, pre-faulted, page-aligned shared memory."""
        size = size_argument(size, "size")
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except (OSError, OverflowError) as error:
            raise RuntimeError(
                f"cannot allocate {size} bytes ({error}); ask for 1 or more, up to what is free"
            ) from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        _allocations[address] = memory
        return address

    def free(self, ptr: int) -> int:
        """Free an allocation. Returns 0, or -1 if `ptr` did not come from `alloc`."""
        memory = _allocations.pop(size_argument(ptr, "ptr"), None)
        if memory is None:
            return -1
        memory.close()
        return 0


def is_whole_allocation(address: int, size: int) -> bool:
    memory = _allocations.get(address)
    return memory is not None and _pages(size) == _pages(len(memory))


def _pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE)
