"""Iterators that produce items ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_items[T](items: Iterable[T], depth: int) -> Iterator[T]:
    """Advance an iterable ahead of its consumer, so that asynchronous work that it starts can overlap.

    Args:
        items: The source, which is advanced in the calling thread.
        depth: Number of later items that are produced before an item is yielded.

    Yields:
        The items in their original order.
    """
    pending: deque[T] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > depth:
            yield pending.popleft()
    yield from pending


def prefetch_map[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int, depth: int) -> Generator[R]:
    """Map a function over items in background threads. Closing the generator cancels the calls that have not started.

    Args:
        function: Called once for each item.
        items: The inputs, which may be infinite.
        thread_count: Number of worker threads.
        depth: Maximum number of items submitted beyond the one that the consumer waits for.

    Yields:
        The results in the order of `items`.
    """
    pool = ThreadPoolExecutor(thread_count)
    try:
        for future in prefetch_items((pool.submit(function, item) for item in items), depth):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
