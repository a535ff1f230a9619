import pytest
import torch
from torch.nn import functional as F

from twinview import TwinviewError
from twinview.losses import MemoryBank


def test_update_moves_row_halfway_on_unit_sphere():
    bank = MemoryBank(images=4, size=3)
    expected = F.normalize(bank.vectors[2] + torch.tensor([0.0, 0.0, 1.0]), dim=0)
    bank.update(torch.tensor([2]), torch.tensor([[0.0, 0.0, 5.0]]))
    torch.testing.assert_close(bank.vectors[2], expected)


def test_update_keeps_other_rows():
    bank = MemoryBank(images=4, size=3)
    expected = bank.vectors[[0, 1, 3]]
    bank.update(torch.tensor([2]), torch.ones(1, 3))
    assert torch.equal(bank.vectors[[0, 1, 3]], expected)


def test_update_ignores_overflowed_embedding():
    bank = MemoryBank(images=4, size=3)
    expected = bank.vectors.clone()
    bank.update(torch.tensor([2]), torch.tensor([[torch.inf, 0.0, 1.0]]))
    assert torch.equal(bank.vectors, expected)


def test_memory_bank_rejects_single_image():
    with pytest.raises(TwinviewError, match="images=1"):
        MemoryBank(images=1, size=3)
