"""Process-wide settings that a program can opt in to. Importing this module does not import torch."""

from twinview.utils.allocator import retain_freed_memory


def configure_runtime() -> None:
    """Tune the whole process for repeated large tensor allocations, as the command line does.

    On Linux with glibc, the allocator then keeps freed memory for reuse until the process exits. This cannot be undone,
    so no other twinview function calls it. Without it, commands and `Encoder.embed` reuse memory for their own
    duration, if they run in the main thread. It speeds up everything else: calls from other threads, long series of
    short calls, and your own loops over `Encoder.encode` or `twinview.losses`.
    """
    retain_freed_memory()
