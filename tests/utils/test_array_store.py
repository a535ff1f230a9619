"""The append-only array store."""

import numpy as np
import pytest
from helpers.interruptions import SimulatedInterruption

from twinview.utils.array_store import KEY_ONLY_DTYPE, MAX_FILE_COUNT, ArrayStore

KEY_COUNT = 200


def open_store(directory):
    return ArrayStore(directory, (2,), np.float32)


def create_batch(keys):
    keys = np.asarray(keys, np.uint64)
    return keys.view(KEY_ONLY_DTYPE), np.stack([keys, 2 * keys], axis=1)


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    """A store that received KEY_COUNT rows in random order, in more batches than it keeps files."""
    directory = tmp_path_factory.mktemp("store")
    store = open_store(directory)
    for keys in np.array_split(np.random.default_rng(0).permutation(KEY_COUNT), 70):
        store.append([create_batch(keys)])
    return directory


def test_get_rows_returns_every_appended_row(store_directory):
    store = open_store(store_directory)
    rows = store.get_rows(store.find_indices(np.arange(KEY_COUNT, dtype=np.uint64)))
    assert rows[:].tolist() == [[key, 2 * key] for key in range(KEY_COUNT)]


def test_find_indices_marks_absent_key(store_directory):
    assert open_store(store_directory).find_indices(np.array([KEY_COUNT], np.uint64)).tolist() == [-1]


def test_append_bounds_file_count(store_directory):
    assert len(list(store_directory.iterdir())) <= MAX_FILE_COUNT


def test_interrupted_append_leaves_store_empty(tmp_path):
    def generate_batches():
        yield create_batch([1, 2])
        raise SimulatedInterruption

    with pytest.raises(SimulatedInterruption):
        open_store(tmp_path).append(generate_batches())
    assert len(open_store(tmp_path).metadata) == 0


def test_init_deletes_truncated_file(tmp_path):
    open_store(tmp_path).append([create_batch([1, 2])])
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert len(open_store(tmp_path).metadata) == 0
    assert not path.exists()
