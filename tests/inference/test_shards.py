from hypothesis import given
from hypothesis import strategies as st

from twinview.inference.result_table import PartSummary
from twinview.inference.shards import assign_shards


@given(shards=st.lists(st.lists(st.booleans(), min_size=1, max_size=6), max_size=9), process_count=st.integers(1, 7))
def test_assign_shards_gives_each_unfinished_part_to_one_process(shards, process_count):
    keys = [(shard_index, part_index) for shard_index, parts in enumerate(shards) for part_index in range(len(parts))]
    finished_parts = [PartSummary(*key, len(shards[key[0]]), 1, {}, {}) for key in keys if shards[key[0]][key[1]]]
    assigned_keys = []
    for assignments in assign_shards(len(shards), finished_parts, process_count):
        for assignment in assignments:
            assert not all(shards[assignment.shard_index]), "a finished shard would be listed"
            part_indices = assignment.select_parts(len(shards[assignment.shard_index]))
            assigned_keys += [(assignment.shard_index, part_index) for part_index in part_indices]
    assert sorted(assigned_keys) == [key for key in keys if not shards[key[0]][key[1]]]


def test_assign_shards_divides_the_last_shard_among_idle_processes():
    work = [[(item.shard_index, item.select_parts(4)) for item in items] for items in assign_shards(3, [], 2)]
    assert work == [[(0, [0, 1, 2, 3]), (2, [0, 2])], [(1, [0, 1, 2, 3]), (2, [1, 3])]]
