"""Observations of glibc's allocator. As a program, it prints them as JSON for each way of tuning it."""

import ctypes
import json
import platform
import sys

import psutil

from twinview.utils import allocator
from twinview.utils.runtime import configure_runtime

IS_GLIBC = platform.libc_ver()[0] == "glibc"
BUFFER_BYTES = 64 << 20  # Above glibc's largest mmap threshold.
MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in MALLINFO_FIELDS.split())


def load_libc():
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    libc.malloc.argtypes = [ctypes.c_size_t]
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    return libc


def is_mmap_enabled():
    """Return whether a block that exceeds the heap's free space is mapped, as it is by default."""
    libc = load_libc()
    initial_info = libc.mallinfo2()
    address = libc.malloc(initial_info.fordblks + BUFFER_BYTES)
    mapped_block_count = libc.mallinfo2().hblks
    libc.free(address)
    return mapped_block_count > initial_info.hblks


def count_reallocation_page_faults():
    """Return the page faults that filling a large buffer takes, right after one of the same size was freed."""
    import resource  # Windows lacks this module.

    bytearray(BUFFER_BYTES)
    initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(BUFFER_BYTES)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count


def main():
    process = psutil.Process()
    page_faults = {"default": count_reallocation_page_faults()}
    initial_resident_bytes = process.memory_info().rss
    with allocator.reserve_heap(8 * BUFFER_BYTES):
        page_faults["during_reservation"] = count_reallocation_page_faults()
    retained_bytes = process.memory_info().rss - initial_resident_bytes
    page_faults["after_reservation"] = count_reallocation_page_faults()
    configure_runtime()
    page_faults["configured"] = count_reallocation_page_faults()
    observations = {
        "page_faults": page_faults,
        "retained_bytes": retained_bytes,
        "is_mmap_enabled_when_configured": is_mmap_enabled(),
        "has_imported_torch": "torch" in sys.modules,
    }
    print(json.dumps(observations))


if __name__ == "__main__":
    main()
