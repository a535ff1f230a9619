"""The `study` command."""

from typing import Any

from twinview.commands.result import create_result
from twinview.commands.types import (
    AnnotationsPath,
    ConfigPath,
    FrameRate,
    LabelColumn,
    Overwrite,
    PathColumn,
    StudyKind,
)
from twinview.config.presets import PolicyName, PresetName
from twinview.config.types import PositiveInt
from twinview.config.user_config import read_user_config
from twinview.data.factory import DataSource, load_dataset
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.inferred_labels import remove_inferred_labels
from twinview.experiments.grid import GridArgument, parse_grid
from twinview.experiments.metadata import SWEEP_KIND
from twinview.experiments.results import StudyResult, write_results
from twinview.experiments.session import open_study, open_sweep
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device, select_device
from twinview.utils.local_paths import parse_local_path
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument


@manage_cpu_resources
def study(
    kind: StudyKind,
    data: DataSource,
    out: PathLike,
    *,
    seeds: int = 1,
    arms: str | None = None,
    grid: GridArgument | None = None,
    preset: PresetName | None = None,
    policy: PolicyName | None = None,
    config: ConfigPath = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
    **settings: Any,
) -> StudyResult:
    """Run one of the papers' experiments, or a sweep, on your images. Repeat the call to resume.

    Args:
        kind: The experiment.
        data: A directory of images, a manifest, the name of a benchmark, or images in memory.
        out: The directory for the runs, the table, the figures and the report.
        seeds: Number of runs per arm.
        arms: The arms or series to run, such as "ordinary,hard 0.3". Default: all.
        grid: For a sweep, the values of fields of `Recipe`, `preset` or `policy`: strings such as "lr=0.01,0.03", or a
            dict of lists. Every combination is an arm.
        preset: A paper's config to start from. By default, the config is chosen as in `pretrain`.
        policy: An augmentation policy for a type of image.
        config: A TOML file of settings. Keywords take precedence over it.
        path_column: The manifest column that holds the image paths, if its header is not recognized.
        label_column: The manifest column that holds the labels, or several one-hot columns.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        overwrite: Replace an output file that twinview did not write, or that has been edited since.
        **settings: Fields of `Recipe`. `time` is the budget of the whole study. `steps` or `epochs` sets the length
            of each arm instead.

    Returns:
        The contents of results.json: one of the `rows` per arm, one of the `runs` per arm and seed, the tested
        `claims` and the `conclusions`.

    Raises:
        TwinviewError: If an argument is invalid, `time` is too short, or `out` holds another study.
    """
    kind = validate_argument("kind", kind, StudyKind)
    seed_count = validate_argument("seeds", seeds, PositiveInt)
    user_config = read_user_config(settings, config, preset, policy)
    if (kind == SWEEP_KIND) != bool(grid) or (grid and arms):
        raise TwinviewError(
            f"A sweep needs {format_parameter('grid')}, such as {format_parameter('grid', 'lr=0.01,0.03')}, and "
            f"takes no {format_parameter('arms')}. The other studies take no {format_parameter('grid')}."
        )
    output_directory = parse_local_path("out", out)
    dataset = load_dataset(
        data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    ).select_pretraining_images()
    if not dataset.has_predicted_labels:  # Labels from `predict` stay, so that scoring on them is reported as an error.
        dataset = remove_inferred_labels(dataset)
    resolved_device = select_device(device)
    if grid:
        sweep_scope = open_sweep(output_directory, parse_grid(grid), user_config, dataset, seed_count, resolved_device)
        with sweep_scope as (sweep, metadata):
            run_rows = sweep.run_arms(output_directory)
            split = sweep.evaluation_set.split
            result = write_results(output_directory, metadata, run_rows, split, overwrite, sweep.describe_caveats())
    else:
        arm_names = sorted(name.strip() for name in (arms or "").split(",") if name.strip())
        study_scope = open_study(output_directory, kind, user_config, dataset, seed_count, arm_names, resolved_device)
        with study_scope as (runner, metadata):
            run_rows = runner.run_arms(output_directory, metadata.step_count, seed_count)
            result = write_results(output_directory, metadata, run_rows, runner.evaluation_set.split, overwrite)
    return create_result("study", result)
