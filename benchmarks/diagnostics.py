"""Record what `report` finds in healthy runs and in misconfigured ones: python benchmarks/diagnostics.py"""

from harness import ResultFile, create_temporary_directory, unpack_dataset

import twinview
from twinview.checkpoint.run_directory import RunDirectory

STEP_COUNT = 150
NO_COLOR_DISTORTION = {"jitter": 0.0, "grey": 0.0}
# The dataset, the description and the settings of each run.
RUNS = (
    ("cifar10", "Default recipe", {}),
    ("eurosat", "Default recipe", {}),
    ("imagenette", "Default recipe", {}),
    ("cifar10", "Learning rate 20", {"lr": 20.0}),
    ("cifar10", "AdamW with learning rate 3", {"optimizer": "adamw", "lr": 3.0}),
    ("cifar10", "No augmentation", NO_COLOR_DISTORTION | {"crop_min": 1.0, "flip": 0.0}),
    ("cifar10", "No color distortion", NO_COLOR_DISTORTION),
    ("eurosat", "No color distortion", NO_COLOR_DISTORTION),
    ("cifar10", "Temperature 0.01", {"temperature": 0.01}),
    ("cifar10", "Temperature 5", {"temperature": 5.0}),
)
# The final values of these are saved, since the thresholds of `twinview.training.diagnostics` are chosen from them.
METRIC_NAMES = ("loss", "top1", "uniformity", "effective_rank", "effective_rank_z", "penalty_entropy")


def main():
    results = ResultFile("diagnostics")
    for dataset_name, configuration, settings in RUNS:
        run = RunDirectory(create_temporary_directory())
        twinview.pretrain(unpack_dataset(dataset_name), run.path, steps=STEP_COUNT, report=False, **settings)
        report = twinview.report(run.path)
        final_metrics = run.read_metrics()[-1]
        results.add_row(
            dataset=dataset_name,
            configuration=configuration,
            findings=[finding["name"] for finding in report["findings"]],
            **{name: final_metrics[name] for name in METRIC_NAMES},
            colour_kept=report["figures"].get("colour_kept"),
        )


if __name__ == "__main__":
    main()
