"""Train classifiers from 1% of CIFAR-10's labels in about ten minutes: python benchmarks/semi_supervised.py

Each pipeline starts from the image files and an empty cache, and gets the same random labels. Scoring on the test
images is not timed. The pretraining run stays in the scratch directory, and is not repeated while it is there.
"""

import numpy as np
from harness import (
    SCRATCH_DIRECTORY,
    ResultFile,
    compute_linear_top1,
    create_temporary_directory,
    time_call,
    unpack_dataset,
    use_empty_cache,
    write_manifest,
)

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.factory import load_dataset

LABELS_PER_CLASS = 50
# The two budgets from random weights leave the rest of the ten minutes for decoding and for the classifier.
PRETRAINING_BUDGET = "9m45s"
SUPERVISED_BUDGET = "9m55s"
ADAPTATION_BUDGET = "1m"


def write_random_labels(train_directory):
    """Return the path of a manifest with `LABELS_PER_CLASS` random images of each class."""
    rng = np.random.default_rng(0)
    paths = []
    for class_directory in sorted(train_directory.iterdir()):
        paths.extend(rng.permutation(sorted(class_directory.iterdir()))[:LABELS_PER_CLASS])
    return write_manifest(create_temporary_directory() / "labels.csv", paths, [path.parent.name for path in paths])


def main():
    results = ResultFile("semi_supervised")
    directory = unpack_dataset("cifar10")
    manifest_path = write_random_labels(directory / "train")

    def score_pipeline(pipeline, encoder, encoder_seconds, linear_top1=None, **settings):
        classifier, seconds = time_call(
            twinview.finetune, encoder, manifest_path, create_temporary_directory(), **settings
        )
        results.add_row(
            pipeline=pipeline,
            seconds=encoder_seconds + seconds,
            one_percent_top1=twinview.evaluate(classifier, directory / "test")["top1"],
            linear_top1=linear_top1,
        )

    use_empty_cache()
    run = RunDirectory(SCRATCH_DIRECTORY / "ten-minutes")
    pretrained = twinview.pretrain(directory / "train", run.path, time=PRETRAINING_BUDGET, report=False)
    # The run may be from an earlier invocation, so its time is read from its metadata.
    metadata = run.read_metadata()
    pretraining_seconds = metadata.preparation_seconds + metadata.training_seconds
    linear_top1 = compute_linear_top1(pretrained, load_dataset(directory))
    score_pipeline("`pretrain`, then `finetune`", pretrained, pretraining_seconds, linear_top1)

    use_empty_cache()
    adapted, adaptation_seconds = time_call(
        twinview.adapt, directory / "train", create_temporary_directory(), time=ADAPTATION_BUDGET
    )
    score_pipeline("`adapt`, then `finetune`", adapted, adaptation_seconds)

    use_empty_cache()
    score_pipeline("`finetune --scratch`", pretrained, encoder_seconds=0, scratch=True, time=SUPERVISED_BUDGET)


if __name__ == "__main__":
    main()
