"""Examine the claims that are within noise in studies.py: python benchmarks/extended_ablations.py [PART ...]

Longer runs show whether the cause is the length of training. Runs with lightly's components in place of twinview's
show whether it is a bug.
"""

from functools import partial

import torch
from harness import SEEDS, create_temporary_directory, get_cpu_precision, run_parts, unpack_dataset
from lightly_baseline import LightlyConfig, train_simclr
from studies import BASE_SETTINGS, run_study

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.factory import load_dataset
from twinview.experiments.measurement import EvaluationSet
from twinview.experiments.runner import PILOT_ARM

LONG_STEP_COUNT = 4 * BASE_SETTINGS["steps"]
# For each claim, the `LightlyConfig` fields of the arm that should score higher, and of the other one.
LIGHTLY_ARMS_BY_CLAIM = {
    "A nonlinear head beats a linear one": ({}, {"has_linear_head": True}),
    "Stronger color distortion helps contrastive training": ({"color_strength": 1.0}, {"color_strength": 0.125}),
}


def create_initial_model(directory, seed):
    """Return the path of the studies' encoder before training, with its stem initialized from the images."""
    run = RunDirectory(create_temporary_directory())
    twinview.pretrain(directory, run.path, seed=seed, report=False, **BASE_SETTINGS | {"steps": 1})
    return run.initial_model_path


def run_lightly_arms(results):
    """Use the studies' encoder, step count and probe with lightly's augmentation, heads and loss, and torch's AdamW."""
    directory = unpack_dataset("cifar10") / "train"
    weights_path = create_temporary_directory() / "weights.pt"
    initial_model_paths = [create_initial_model(directory, seed) for seed in SEEDS]
    evaluation_set = EvaluationSet.from_dataset(load_dataset(directory), twinview.load(initial_model_paths[0]))

    def score_arm(overrides, seed):
        torch.manual_seed(seed)
        config = LightlyConfig(
            batch_size=BASE_SETTINGS["batch_size"],
            view_size=BASE_SETTINGS["view_size"],
            precision=get_cpu_precision(),
            initial_model_path=initial_model_paths[seed],
            **overrides,
        )
        train_simclr(directory, config, step_count=BASE_SETTINGS["steps"], weights_path=weights_path)
        model = twinview.load(initial_model_paths[seed])
        model.backbone.load_state_dict(torch.load(weights_path))
        return evaluation_set.measure_model(model, PILOT_ARM, should_probe_z=False)["top1"]

    for claim, (higher_overrides, lower_overrides) in LIGHTLY_ARMS_BY_CLAIM.items():
        results.add_row(
            claim=claim,
            higher=[score_arm(higher_overrides, seed) for seed in SEEDS],
            lower=[score_arm(lower_overrides, seed) for seed in SEEDS],
        )


run_long_study = partial(run_study, steps=LONG_STEP_COUNT)
PARTS = {
    "long_head": partial(run_long_study, kind="head", arms=["head linear", "head nonlinear"]),
    # The best arm of each family of losses in studies.py.
    "long_loss": partial(
        run_long_study, kind="loss", arms=["nt-xent 0.1", "unnormalised 10", "nt-logistic 0.2", "triplet-semi-hard 0.8"]
    ),
    "long_color": partial(run_long_study, kind="augment", arms=["contrastive 0.125", "contrastive 1.0"]),
    "long_depth": partial(run_long_study, kind="scale", arms=["encoder depth 0", "encoder depth 4"]),
    "in_lightly": run_lightly_arms,
}

if __name__ == "__main__":
    run_parts("extended_ablations", PARTS)
