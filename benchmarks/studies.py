"""Replicate the papers' claims on CIFAR-10: python benchmarks/studies.py [PART ...]

The studies stay in the scratch directory, so an interrupted part resumes.
"""

from functools import partial

from harness import SCRATCH_DIRECTORY, SEEDS, run_parts, unpack_dataset

import twinview

# The encoder is small, so that two cores can give every arm 1,000 steps for each seed.
BASE_SETTINGS = {
    "width": 0.5,
    "depth": 2,
    "views": 2,
    "batch_size": 64,
    "view_size": 24,
    "image_size": 36,
    "lr": 0.04,
    "head_layers": 2,
    "steps": 1000,
}
ARM_KEYS = ("series", "value", "steps", "seeds", "top1", "top1_z", "uniformity", "tolerance")


def run_study(results, kind, arms, **overrides):
    """Run some arms of a study, and save one row for each tested claim and one for each arm.

    Args:
        results: The `ResultFile` to fill.
        kind: The study.
        arms: Names of its arms, or of whole series of arms.
        **overrides: The settings that differ from `BASE_SETTINGS`.
    """
    output_directory = SCRATCH_DIRECTORY / results.name
    settings = BASE_SETTINGS | overrides
    study = twinview.study(
        kind, unpack_dataset("cifar10"), output_directory, arms=",".join(arms), seeds=len(SEEDS), **settings
    )
    for claim in study["claims"]:
        results.add_row(**{key: value for key, value in claim.items() if key != "sentence"})
    for row in study["rows"]:
        results.add_row(**{key: row[key] for key in ARM_KEYS if key in row})


PARTS = {
    "head": partial(run_study, kind="head", arms=["head", "nonlinear head with rotation"]),
    "loss": partial(
        run_study,
        kind="loss",
        arms=[
            "nt-xent 0.1",
            "nt-xent 0.5",
            "unnormalised",
            "nt-logistic",
            "nt-logistic-semi-hard",
            "triplet",
            "triplet-semi-hard",
        ],
    ),
    "color": partial(
        run_study, kind="augment", arms=["contrastive 0.125", "contrastive 1.0", "supervised 0.125", "supervised 1.0"]
    ),
    "temperature": partial(
        run_study,
        kind="temperature",
        arms=["ordinary 0.05", "ordinary 0.2", "ordinary 1.0", "hard 1.0", "simple", "hard-simple"],
    ),
    "length": partial(run_study, kind="scale", arms=["1x as long 32", "3x as long 32"], batch_size=32, lr=0.03),
    "encoder": partial(
        run_study, kind="scale", arms=["encoder width 0.5", "encoder width 2", "encoder depth 0", "encoder depth 4"]
    ),
    "batch": partial(run_study, kind="scale", arms=["1x as long 128", "1x as long 512"], batch_size=512, lr=0.08),
    # The smaller batch with the step count of the larger one, and so a quarter of its samples.
    "batch_at_equal_steps": partial(run_study, kind="scale", arms=["1x as long 128"], batch_size=128),
    "transform_pairs": partial(
        run_study,
        kind="augment",
        arms=["crop then crop", "crop then colour", "colour then crop", "colour then colour"],
        steps=300,
    ),
}

if __name__ == "__main__":
    run_parts("studies", PARTS)
