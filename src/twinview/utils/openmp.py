"""Run-time control of how torch's OpenMP threads wait for each other.

They spin by default, which is fastest on idle cores. On shared cores, a spinning thread takes the time that the thread
it waits for needs, and training becomes many times slower. `OMP_WAIT_POLICY` is read only once, when torch is imported.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from twinview.utils.allocator import is_address_space_limited


def limit_spin_waiting() -> AbstractContextManager[None]:
    """Make waiting OpenMP threads sleep almost at once. The thread count, and so the rounding, does not change.

    Returns:
        A context manager that restores the previous behavior on exit. It does nothing if torch does not use OpenMP.
    """
    runtime = _load_openmp_runtime()
    if runtime is None:
        return nullcontext()
    # The LLVM and Intel runtimes also export GNU's entry points, so they are identified first.
    if hasattr(runtime, "kmp_set_blocktime"):
        return _disable_block_time(runtime)
    # The GNU runtime exits the process if it cannot start a thread, as when there is no address space for its stack.
    if hasattr(runtime, "GOMP_parallel") and not is_address_space_limited():
        return _hold_idle_team(runtime)
    return nullcontext()


@contextmanager
def _disable_block_time(runtime: ctypes.CDLL) -> Iterator[None]:
    previous_milliseconds = runtime.kmp_get_blocktime()
    runtime.kmp_set_blocktime(0)
    try:
        yield
    finally:
        runtime.kmp_set_blocktime(previous_milliseconds)


@contextmanager
def _hold_idle_team(runtime: ctypes.CDLL) -> Iterator[None]:
    """Keep a team of sleeping threads alive, since the GNU runtime has no function that sets its spin count.

    As its manual says under GOMP_SPINCOUNT, it spins 100 times instead of 300,000 while it has more threads than there
    are CPUs. A team exists until the thread that started it exits.
    """
    # The runtime counts torch's threads and this team's workers, against the CPUs in the process's affinity mask.
    worker_count = max(1, len(os.sched_getaffinity(0)) - torch.get_num_threads() + 1)
    team_size = worker_count + 1
    should_exit = threading.Event()

    def start_team_and_wait() -> None:
        # The team's only work is one call of a C function that has no side effect.
        runtime.GOMP_parallel(runtime.omp_get_thread_num, None, team_size, 0)
        should_exit.wait()

    thread = threading.Thread(target=start_team_and_wait, name="twinview-idle-openmp-team", daemon=True)
    thread.start()
    try:
        yield
    finally:
        should_exit.set()
        thread.join()


@cache
def _load_openmp_runtime() -> ctypes.CDLL | None:
    """Return a handle to torch's copy of the runtime. Other packages, such as scikit-learn, bundle their own."""
    # Except on Windows, a symbol lookup in torch's extension module also searches the libraries that it links to.
    library_name = "libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__
    try:
        return ctypes.CDLL(library_name)
    except OSError:
        return None
