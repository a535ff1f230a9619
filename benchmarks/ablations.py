"""Change one part of the default recipe at a time: python benchmarks/ablations.py [PART ...]

Every score is from images of the training split.
"""

from contextlib import nullcontext
from unittest import mock

from harness import (
    SEEDS,
    compute_linear_top1,
    create_temporary_directory,
    load_tuning_dataset,
    run_parts,
    unpack_dataset,
)

import twinview
from twinview.models.backbones.compact import CompactBuilder

# No setting disables the whitening stem, so this ablation patches out its initialization.
RANDOM_STEM = "Random stem instead of the whitening stem"
SETTINGS_BY_CHANGE = {
    "None (the default recipe)": {},
    RANDOM_STEM: {},
    "AdamW instead of Muon": {"optimizer": "adamw", "lr": 2e-3},
    "Inference at the training resolution": {"image_size": 24, "view_size": 24},
    "Minimum crop area 0.08": {"crop_min": 0.08},
    "Temperature 0.5": {"temperature": 0.5},
}
# None of those changes alters the cost of a step much, so they are compared at an equal step count.
STEP_COUNT = 200
# Progressive resizing makes the early steps faster, so it is compared at equal time.
RESIZING_BUDGET_SECONDS = 12


def score_recipe(dataset_name, **settings):
    """Pretrain once for each seed, and return the linear top-1 of each run."""
    directory = unpack_dataset(dataset_name)
    tuning_dataset = load_tuning_dataset(dataset_name)
    encoders = (
        twinview.pretrain(directory, create_temporary_directory(), seed=seed, report=False, **settings)
        for seed in SEEDS
    )
    return [compute_linear_top1(encoder, tuning_dataset) for encoder in encoders]


def measure_recipe_changes(results):
    for change, settings in SETTINGS_BY_CHANGE.items():
        stem_patch = mock.patch.object(CompactBuilder, "init_weights_from_data")
        with stem_patch if change == RANDOM_STEM else nullcontext():
            results.add_row(change=change, top1=score_recipe("cifar10", steps=STEP_COUNT, **settings))


def measure_progressive_resizing(results):
    for name in ("eurosat", "imagenette"):
        results.add_row(
            dataset=name,
            fixed_size_top1=score_recipe(name, time=RESIZING_BUDGET_SECONDS, growing_views=False),
            progressive_top1=score_recipe(name, time=RESIZING_BUDGET_SECONDS),
        )


PARTS = {"recipe": measure_recipe_changes, "progressive_resizing": measure_progressive_resizing}

if __name__ == "__main__":
    run_parts("ablations", PARTS)
