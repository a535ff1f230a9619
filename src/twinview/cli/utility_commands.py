"""The commands that inspect data, runs and the cache. Each docstring is the command's `--help` text."""

from dataclasses import asdict

import twinview
from twinview.cli.config_flags import DEFAULT_RECIPE_FLAGS, RecipeFlags
from twinview.cli.formatters.utility import (
    format_cache_result,
    format_convert_result,
    format_demo_result,
    format_preview_result,
    format_report_result,
)
from twinview.cli.output import print_result
from twinview.cli.parameters import (
    DEFAULT_SOURCE_OPTIONS,
    ClassListOption,
    ConfigOption,
    DataArgument,
    DeviceOption,
    Flag,
    JsonFlag,
    OverwriteFlag,
    PolicyOption,
    PresetOption,
    SourceOptions,
)
from twinview.config.types import TaskName


def demo(*, out: str = "twinview-demo", time: str = "20s", device: DeviceOption = None, json: JsonFlag = False) -> None:
    """Pretrain on a small built-in dataset and evaluate the encoder, offline.

    It pretrains on handwritten digits without their labels, then measures the accuracy with a few labels.

    Args:
        out: The run directory.
        time: The pretraining time.
    """
    print_result(twinview.demo(out, time, device), format_demo_result, json)


def preview(
    data: DataArgument,
    /,
    *,
    out: str,
    preset: PresetOption = None,
    policy: PolicyOption = None,
    config: ConfigOption = None,
    classes: ClassListOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
    settings: RecipeFlags = DEFAULT_RECIPE_FLAGS,
) -> None:
    """Summarize a dataset, and show the augmented views that pretrain would use with the same flags.

    Args:
        out: The image grid to write (.png).
    """
    result = twinview.preview(
        data,
        out,
        preset=preset,
        policy=policy,
        config=config,
        classes=classes,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
        **asdict(settings),
    )
    print_result(result, format_preview_result, json)


def convert(
    data: DataArgument,
    /,
    *,
    out: str,
    task: TaskName | None = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write a dataset's paths and labels as a CSV manifest, or as tasks for Label Studio.

    Args:
        out: The manifest (.csv), or the tasks (.json) with their labeling config beside them.
        task: Whether a label is one class, any number of tags, or a number. Default: inferred from the labels.
    """
    result = twinview.convert(data, out, task=task, overwrite=overwrite, **asdict(source_options))
    print_result(result, format_convert_result, json)


def report(
    run: str,
    /,
    *more_runs: str,
    out: str | None = None,
    data: str | None = None,
    images: bool | None = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write a self-contained page of training diagnostics for a run, or a comparison of several runs.

    Args:
        run: A run directory from pretrain or adapt.
        more_runs: Further runs, whose curves and scores are then shown on one page.
        out: The page to write (.html). Default: report.html in the run directory, or comparison.html for several runs.
        data: The training images if they have moved, or labeled images to evaluate on.
        images: Include training images. Default: only in a page outside the run directory, since runs get shared.
    """
    result = twinview.report(
        [run, *more_runs] if more_runs else run,
        out,
        data=data,
        images=images,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_report_result, json)


def cache(*, clear: Flag = False, json: JsonFlag = False) -> None:
    """List or clear the decoded images and features that are cached on disk.

    Args:
        clear: Delete them. Downloaded benchmarks and entries that are being written remain.
    """
    print_result(twinview.cache(clear), format_cache_result, json)
