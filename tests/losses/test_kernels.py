from typing import get_args

from twinview.config.types import LossName
from twinview.losses.kernels import LOSS_KERNELS


def test_loss_kernels_cover_all_config_names():
    assert set(LOSS_KERNELS) == set(get_args(LossName))
