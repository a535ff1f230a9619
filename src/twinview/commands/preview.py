"""The `preview` command."""

from collections import Counter, defaultdict
from typing import Any, TypedDict

import numpy as np

from twinview.commands.result import create_result
from twinview.commands.types import (
    AnnotationsPath,
    ClassListPath,
    ConfigPath,
    FrameRate,
    LabelColumn,
    Overwrite,
    PathColumn,
)
from twinview.config.presets import PolicyName, PresetName
from twinview.config.user_config import read_user_config
from twinview.data.class_names import sort_classes
from twinview.data.decoded_dataset import DecodedDataset, load_decoded_dataset
from twinview.data.factory import DataSource, load_dataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.methods.pretraining.factory import create_pretraining_method
from twinview.reporting import image_grid
from twinview.training.batch_loader import BatchLoader
from twinview.training.builder import plan_run
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import ComputeResources, Device, select_device
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import PathLike

# With each original beside its views, the grid is square.
GRID_IMAGE_COUNT = 8
GRID_VIEW_COUNT = 7


class PreviewResult(TypedDict):
    """The result of `preview`.

    Attributes:
        out: The image grid that was written.
        images: Number of readable training images.
        sizes: The (width, height) of the smallest, median and largest image by area.
        bands: Number of images for each channel count.
        depths: Number of images for each bit depth.
        windows: For each bit depth above 8, the `low` and `high` intensity of each channel.
        classes: Number of images in each class.
        unlabeled: Number of images without a label.
        groups: Number of groups.
        exact_duplicates: The paths of each set of files with identical content.
        skipped: The reason for skipping each unreadable file, by path.
        reasons: The reasons for the settings that were selected, and any problem with the labels.
    """

    out: str
    images: int
    sizes: dict[str, tuple[int, int]]
    bands: dict[str, int]
    depths: dict[str, int]
    windows: dict[str, dict[str, list[float]]]
    classes: dict[str, int]
    unlabeled: int
    groups: int
    exact_duplicates: list[list[str]]
    skipped: dict[str, str]
    reasons: list[str]


@manage_cpu_resources
def preview(
    data: DataSource,
    out: PathLike,
    *,
    preset: PresetName | None = None,
    policy: PolicyName | None = None,
    config: ConfigPath = None,
    classes: ClassListPath = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
    **settings: Any,
) -> PreviewResult:
    """Summarize a dataset, and show the augmented views that `pretrain` would use with the same arguments.

    Args:
        data: A directory of images, a manifest, the name of a benchmark, or images in memory.
        out: The image grid to write (.png).
        preset: A published recipe. Default: "auto".
        policy: An augmentation policy for a type of image.
        config: A TOML file of settings. Keywords take precedence over it.
        classes: A text file that lists the classes to keep, one per line.
        path_column: The manifest column that holds the image paths, if its header is not recognized.
        label_column: The manifest column that holds the labels, or several one-hot columns.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        overwrite: Replace an output file that twinview did not write, or that has been edited since.
        **settings: Fields of `Recipe`, as for `pretrain`.

    Returns:
        A dict with the counts of images by size, channel count, bit depth and class, the exact duplicates, the
        skipped files, and the `reasons` for the selected settings.

    Raises:
        TwinviewError: If a setting is invalid, no image can be read, or `out` must not be replaced.
    """
    method = create_pretraining_method(read_user_config(settings, config, preset, policy))
    dataset = load_dataset(
        data, classes, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    )
    output = OutputFile.from_argument(out, image_grid.IMAGE_GRID_SUFFIXES, overwrite, dataset.iterate_input_files())
    training_set = dataset.select_pretraining_images()
    statistics = compute_dataset_statistics(training_set)
    metadata = plan_run(method, statistics, ComputeResources(select_device(device))).metadata
    decoded = load_decoded_dataset(training_set, metadata.preprocessing)
    loader = BatchLoader(decoded, metadata.recipe)
    grid = image_grid.create_view_grid(loader, loader.get_sample_indices(GRID_IMAGE_COUNT), GRID_VIEW_COUNT)
    image_grid.save_image(grid, output)

    readable_set = decoded.images
    label_counts = Counter(filter(None, readable_set.labels))
    reasons = list(metadata.config_reasons)
    if readable_set.label_error:
        reasons.append(readable_set.label_error)
    result = PreviewResult(
        out=str(output.path),
        images=len(decoded),
        sizes=_summarize_sizes(decoded),
        bands=dict(Counter(map(str, decoded.metadata["num_channels"].tolist()))),
        depths=dict(Counter(bit_depth.decode() for bit_depth in decoded.metadata["bit_depth"].tolist())),
        windows={
            bit_depth: {"low": list(window.low), "high": list(window.high)}
            for bit_depth, window in metadata.model_config.intensity_windows.items()
        },
        classes={name: label_counts[name] for name in sort_classes(label_counts)},
        unlabeled=readable_set.labels.count(None),
        groups=len(set(filter(None, readable_set.groups))),
        exact_duplicates=_group_identical_files(decoded),
        skipped=decoded.skipped,
        reasons=reasons,
    )
    return create_result("preview", result)


def _summarize_sizes(decoded: DecodedDataset) -> dict[str, tuple[int, int]]:
    sizes = decoded.metadata[np.argsort(decoded.areas)][["width", "height"]]
    return {"smallest": sizes[0].tolist(), "median": sizes[len(sizes) // 2].tolist(), "largest": sizes[-1].tolist()}


def _group_identical_files(decoded: DecodedDataset) -> list[list[str]]:
    paths_by_hash = defaultdict(list)
    for content_hash, path in zip(decoded.hashes.tolist(), decoded.images.paths, strict=True):
        paths_by_hash[content_hash].append(path)
    return [paths for paths in paths_by_hash.values() if len(paths) > 1]
