import json
from typing import NamedTuple

import numpy as np
import pytest
from helpers.interruptions import SimulatedInterruption

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.errors import DivergenceError
from twinview.methods.finetuning import grid_search

SETTINGS = {"preset": "simclr-transfer", "steps": 3, "batch_size": 16, "crop_min": 0.9}
CONVERGING_TRIAL_NUMBERS = (1, 40)  # The other trials diverge at once, which saves time.
TRIALS_BEFORE_INTERRUPTION = 30


class Trial(NamedTuple):
    lr: float
    weight_decay: float
    split_names: list[str]


class Search(NamedTuple):
    run: RunDirectory
    trials: list[Trial]


@pytest.fixture(scope="module")
def search(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """A search that was interrupted, resumed, and repeated once it was finished."""
    run = RunDirectory(tmp_path_factory.mktemp("search"))
    train_classifier = grid_search.train_classifier
    trials = []
    should_interrupt = True

    def record_trial(task, dataset, output_directory):
        if should_interrupt and len(trials) == TRIALS_BEFORE_INTERRUPTION:
            raise SimulatedInterruption
        trials.append(Trial(task.default_layer["lr"], task.default_layer["weight_decay"], dataset.splits))
        if len(trials) not in CONVERGING_TRIAL_NUMBERS:
            raise DivergenceError
        return train_classifier(task, dataset, output_directory)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(grid_search, "train_classifier", record_trial)
        with pytest.raises(SimulatedInterruption):
            twinview.finetune(pretrained_run_directory, labeled_directory, run.path, **SETTINGS)
        should_interrupt = False
        for _ in range(2):
            twinview.finetune(pretrained_run_directory, labeled_directory, run.path, **SETTINGS)
    return Search(run, trials)


def test_grid_search_runs_each_point_of_the_paper_once(search):
    expected = [(lr, decay / lr) for lr in np.logspace(-4, -1, 7) for decay in (0, *np.logspace(-6, -3, 7))]
    np.testing.assert_allclose([(trial.lr, trial.weight_decay) for trial in search.trials], expected)


def test_grid_search_trains_on_four_fifths_of_the_training_split(search):
    assert all(trial.split_names == ["train"] * 48 for trial in search.trials)


def test_grid_search_retrains_the_best_point_on_all_training_labels(search):
    results = json.loads(search.run.grid_search_path.read_text())
    best_result = max(results, key=lambda result: result["accuracy"] or 0)
    metadata = search.run.read_metadata()
    assert metadata.recipe.lr == best_result["lr"]
    assert metadata.recipe.weight_decay == best_result["weight_decay"]
    assert metadata.image_count == 60


def test_grid_search_keeps_only_the_results_of_its_trials(search):
    results = json.loads(search.run.grid_search_path.read_text())
    assert sum(result["accuracy"] is not None for result in results) == len(CONVERGING_TRIAL_NUMBERS)
    assert not search.run.trials_directory.exists()


def test_grid_search_fails_if_every_trial_diverges(pretrained_run_directory, labeled_directory, tmp_path, monkeypatch):
    def raise_divergence(*arguments):
        raise DivergenceError

    monkeypatch.setattr(grid_search, "train_classifier", raise_divergence)
    with pytest.raises(TwinviewError, match="All 8 trials diverged"):
        twinview.finetune(pretrained_run_directory, labeled_directory, tmp_path, lr=0.1, **SETTINGS)
