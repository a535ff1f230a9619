"""The fast matrix product and top-k selection against PyTorch's own."""

import torch
from helpers.random_tensors import create_random_embeddings
from hypothesis import given
from hypothesis import strategies as st

from twinview.ops import linalg

# These are large enough for the oneDNN path.
QUERIES = create_random_embeddings(700, 40, dtype=torch.float32)
KEYS = create_random_embeddings(900, 40, seed=1, dtype=torch.float32)


def test_matmul_transposed_matches_matmul():
    torch.testing.assert_close(linalg.matmul_transposed(QUERIES, KEYS), QUERIES @ KEYS.T, atol=1e-4, rtol=1e-4)


def test_matmul_transposed_falls_back_without_onednn_operator(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(linalg, "is_onednn_matmul_available", linalg.is_onednn_matmul_available.__wrapped__)
    assert torch.equal(linalg.matmul_transposed(QUERIES, KEYS), QUERIES @ KEYS.T)


@given(column_count=st.integers(1, 3000), k=st.integers(1, 40), level_count=st.sampled_from([3, 1 << 20]))
def test_select_top_k_matches_sort(column_count, k, level_count):
    matrix = torch.randint(level_count, (5, column_count), generator=torch.Generator().manual_seed(k)).float()
    k = min(k, column_count)
    values, indices = linalg.select_top_k(matrix, k)
    assert torch.equal(values, matrix.sort(descending=True).values[:, :k])
    assert torch.equal(matrix.gather(1, indices), values)
    assert all(len(set(row_indices)) == k for row_indices in indices.tolist())
