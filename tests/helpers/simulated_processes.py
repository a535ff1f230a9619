"""Threads that stand in for the processes of an inference command, since starting a real one takes seconds."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from twinview.distributed import collectives
from twinview.distributed.process_group import DistributedContext
from twinview.errors import TwinviewError
from twinview.inference import job

TIMEOUT_SECONDS = 60
_thread_state = threading.local()


class PeerExitedError(TwinviewError):
    """What a collective operation raises after another rank has failed."""


def get_rank():
    """Return the rank of the calling thread."""
    return _thread_state.rank


def run_on_ranks(process_count, function):
    """Call `function(rank)` once for each rank, and return the results, or raise the error that came first."""
    barrier = threading.Barrier(process_count, timeout=TIMEOUT_SECONDS)
    messages = [b""] * process_count
    errors = []

    def wait_for_ranks():
        try:
            barrier.wait()
        except threading.BrokenBarrierError as error:
            raise PeerExitedError from error

    def exchange_objects(value):
        messages[get_rank()] = pickle.dumps(value)
        wait_for_ranks()
        values = list(map(pickle.loads, messages))
        wait_for_ranks()
        return values

    def gather_objects(value):
        values = exchange_objects(value)
        return [] if get_rank() else values

    @contextmanager
    def init_distributed(device, timeout):
        yield DistributedContext(get_rank(), process_count)

    def run_rank(rank):
        _thread_state.rank = rank
        try:
            return function(rank)
        except Exception as error:
            errors.append(error)
            barrier.abort()

    with pytest.MonkeyPatch.context() as monkeypatch, ThreadPoolExecutor(process_count) as executor:
        monkeypatch.setattr(job, "init_distributed", init_distributed)
        monkeypatch.setattr(collectives, "broadcast_from_main_process", lambda value: exchange_objects(value)[0])
        monkeypatch.setattr(collectives, "gather_on_main_process", gather_objects)
        results = list(executor.map(run_rank, range(process_count)))
    if errors:
        raise errors[0]
    return results
