"""The bound on how far `prefetch_map` runs ahead of its consumer."""

from twinview.utils.prefetch import prefetch_map


def test_prefetch_map_yields_results_in_order():
    results = prefetch_map(lambda item: item**2, range(20), thread_count=3, depth=4)
    assert list(results) == [item**2 for item in range(20)]


def test_prefetch_map_reads_at_most_depth_items_ahead():
    items = iter(range(20))
    results = prefetch_map(str, items, thread_count=3, depth=4)
    for _ in range(3):
        next(results)
    assert next(items) <= 3 + 4
