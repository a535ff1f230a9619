"""Small pretraining runs, for tests that compare loss curves."""

from helpers.synthetic_data import QUICK_SETTINGS

import twinview
from twinview.checkpoint.run_directory import RunDirectory

ACCELERATION_REJECTED_MESSAGE = "Continuing without it"
STABLE_LR = 0.005  # Low enough that rounding differences between two implementations do not grow.


def read_losses(run_directory):
    """Return the loss of each logged step."""
    return [record["loss"] for record in RunDirectory(run_directory).read_metrics()]


def pretrain_and_read_losses(data, output_directory, **settings):
    """Pretrain with `QUICK_SETTINGS` on the CPU, unless `settings` override them, and return the logged losses."""
    twinview.pretrain(data, output_directory, **QUICK_SETTINGS | {"device": "cpu"} | settings)
    return read_losses(output_directory)
