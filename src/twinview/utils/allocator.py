"""Reuse of large buffers under glibc's allocator.

glibc returns a large block to the kernel when it is freed, so every training step or inference batch would take page
faults on all of its activations again. With another C library, the functions here do nothing.
"""

import ctypes
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

# Parameters of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
MAX_TRIM_THRESHOLD_BYTES = (1 << 31) - 1  # `mallopt` takes a C int.
# Just below 32 MiB, the upper limit of glibc's dynamic mmap threshold, so blocks of this size can come from the heap.
HEAP_BLOCK_BYTES = 31 << 20
# An untouched block normally occupies one 4 KiB page. With huge pages it occupies 2 MiB, which these few blocks reveal.
PROBE_BLOCK_COUNT = 4
MAX_PROBE_RESIDENT_BYTES = 2 << 20
OVERCOMMIT_MODE_FILE = Path("/proc/sys/vm/overcommit_memory")
STRICT_OVERCOMMIT_MODE = "2"

_is_retaining_memory = threading.Event()


def retain_freed_memory() -> None:
    """Make the allocator keep freed memory for reuse until the process exits.

    This cannot be undone: glibc has no call that reads these settings, and `mallopt` permanently disables its dynamic
    thresholds.
    """
    libc = _load_glibc()
    if libc is None:
        return
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, MAX_TRIM_THRESHOLD_BYTES)
    _is_retaining_memory.set()


def raise_mmap_threshold() -> None:
    """Let blocks of up to `HEAP_BLOCK_BYTES` come from the heap, without overriding any setting.

    glibc raises its dynamic threshold in this way whenever a program frees a block of that size. A threshold that the
    host program has set explicitly stays as it is.
    """
    libc = _load_glibc()
    if libc is not None:
        libc.free(libc.malloc(HEAP_BLOCK_BYTES))


def release_freed_memory() -> None:
    """Return the heap's free pages to the kernel, before allocating a block that is too large to reuse them."""
    libc = _load_glibc()
    if libc is not None:
        libc.malloc_trim(0)


@contextmanager
def reserve_heap(size_bytes: int) -> Iterator[None]:
    """Reuse freed buffers of any size within the block, and return their memory to the kernel on exit.

    The heap is extended, and all of the extension is freed except its last block. glibc serves requests from free heap
    space before it considers `mmap`, and cannot shrink the heap below a block that is in use. No setting changes.
    As with any heap memory, a buffer that outlives the block keeps the free space below it from being returned.

    Args:
        size_bytes: Address space to reserve. It occupies physical memory only where it is used.
    """
    libc = _load_glibc()
    # Another thread's arena consists of small separate heaps, which glibc unmaps as soon as they are free.
    is_main_thread = threading.current_thread() is threading.main_thread()
    if libc is None or not is_main_thread or _is_retaining_memory.is_set() or is_address_space_limited():
        yield
        return
    raise_mmap_threshold()
    addresses = sorted(_allocate_untouched_blocks(libc, size_bytes // HEAP_BLOCK_BYTES))
    last_address = addresses.pop() if addresses else None
    for address in addresses:
        libc.free(address)
    try:
        yield
    finally:
        libc.free(last_address)
        libc.malloc_trim(0)


def _allocate_untouched_blocks(libc: ctypes.CDLL, block_count: int) -> list[int]:
    """Allocate heap blocks and return their addresses. Stop after a few if they turn out to occupy physical memory."""
    process = psutil.Process()
    initial_resident_bytes = process.memory_info().rss
    addresses = [libc.malloc(HEAP_BLOCK_BYTES) for _ in range(min(block_count, PROBE_BLOCK_COUNT))]
    if process.memory_info().rss - initial_resident_bytes <= MAX_PROBE_RESIDENT_BYTES:
        addresses += [libc.malloc(HEAP_BLOCK_BYTES) for _ in range(block_count - len(addresses))]
    return [address for address in addresses if address is not None]


def is_address_space_limited() -> bool:
    """Return whether unused address space counts against a limit, so that reserving it could fail other requests."""
    if sys.platform != "linux":
        return True
    import resource  # Windows lacks this module.

    soft_limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if any(limit != resource.RLIM_INFINITY for limit in soft_limits):
        return True
    with suppress(OSError):
        return OVERCOMMIT_MODE_FILE.read_text().strip() == STRICT_OVERCOMMIT_MODE
    return False


@cache
def _load_glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes = [ctypes.c_size_t]
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.free.restype = None
    libc.malloc_trim.argtypes = [ctypes.c_size_t]
    return libc
