"""Compare `adapt` with a frozen DINOv2-S at equal time: python benchmarks/adapt.py [DATASET[:BUDGET] ...]

The default budget is T, the time in which the baseline embeds the images. BUDGET is a multiple of it, such as 5T, or
a duration, such as 600s. With a BUDGET, T is that of the baseline's last run, and there is one seed.
"""

import sys

import numpy as np
from dinov2_baseline import DATASET_NAMES, FewLabelTask
from harness import SEEDS, ResultFile, create_temporary_directory, time_call, use_empty_cache

import twinview
from twinview.checkpoint.run_directory import RunDirectory

LABELS_PER_CLASS = (1, 4, 10, 40, None)  # None stands for all labels.
ERROR_RATIO_INDEX = LABELS_PER_CLASS.index(4)


def compute_accuracies(task, features):
    """Return the accuracy at each of `LABELS_PER_CLASS`. Every model gets the same draws and the same classifier."""
    return [round(task.score_random_labels(features, count), 1) for count in LABELS_PER_CLASS]


def adapt_with_default_budget(task):
    """Return one model for each seed, and the time of the first, which alone starts from an empty cache."""
    first_model, seconds = time_call(task.run_adapt)
    other_models = [
        twinview.adapt(
            task.pool_paths, create_temporary_directory(), time=task.baseline_seconds, seed=seed, patches=False
        )
        for seed in SEEDS[1:]
    ]
    return [first_model, *other_models], seconds


def adapt_with_budget(task, budget):
    """Return a list of one model, and the time that it took from an empty cache."""
    if budget.endswith("T"):
        budget = float(budget.removesuffix("T")) * task.baseline_seconds
    use_empty_cache()
    model, seconds = time_call(
        twinview.adapt, task.pool_paths, create_temporary_directory(), time=budget, patches=False
    )
    return [model], seconds


def compare_with_baseline(dataset_name, budget=None):
    task = FewLabelTask(dataset_name)
    if budget:
        results = ResultFile(f"adapt-{dataset_name}-{budget}")
    else:
        results = ResultFile(f"adapt-{dataset_name}")
        task.run_baseline()  # The machine's speed varies, so both models are timed in the same session.
    baseline_accuracies = compute_accuracies(task, task.baseline_features)
    results.add_row(
        model="frozen", image_count=len(task.pool_paths), seconds=task.baseline_seconds, accuracies=baseline_accuracies
    )

    models, seconds = adapt_with_budget(task, budget) if budget else adapt_with_default_budget(task)
    # One row per label count, and one column per seed.
    accuracies = np.transpose([compute_accuracies(task, task.embed_images(model)) for model in models])
    recipe = RunDirectory(models[0].provenance.run_directory).read_metadata().recipe
    results.add_row(
        model="adapt",
        image_count=recipe.sample or len(task.pool_paths),
        backbone=recipe.init,
        image_size=recipe.image_size,
        orientations=recipe.orientations,
        seconds=seconds,
        accuracies=accuracies.tolist(),
        error_ratio=(100 - accuracies[ERROR_RATIO_INDEX].mean()) / (100 - baseline_accuracies[ERROR_RATIO_INDEX]),
    )


if __name__ == "__main__":
    for argument in sys.argv[1:] or DATASET_NAMES:
        compare_with_baseline(*argument.split(":"))
