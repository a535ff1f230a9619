"""The `adapt` command."""

from twinview.commands.types import (
    AnnotationsPath,
    ClassListPath,
    Duration,
    FrameRate,
    ImageSize,
    LabelColumn,
    PathColumn,
)
from twinview.config.user_config import read_user_config
from twinview.data.factory import DataSource, load_dataset
from twinview.methods.adaptation.method import AdaptationMethod
from twinview.models.encoder import Encoder
from twinview.training.session import run_training
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument


@manage_cpu_resources
def adapt(
    data: DataSource,
    out: PathLike,
    *,
    time: Duration | None = None,
    init: PathLike | None = None,
    image_size: ImageSize = None,
    patches: bool | None = None,
    seed: int | None = None,
    classes: ClassListPath = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
) -> Encoder:
    """Adapt a pretrained model to unlabeled images. Repeating the call resumes the run.

    The frozen backbone embeds each image once. A small adapter is then trained on those features with SimCLR's loss,
    using nearest neighbors as positives.

    Args:
        data: The images: a directory, a CSV manifest, a benchmark name, or images or a dataset in memory.
        out: The run directory: new, empty, or that of the run to resume.
        time: The time budget of the whole call, such as `"90s"` or `"10m"`. By default, 1 to 10 minutes.
        init: The pretrained model: a timm model name or a run directory. By default, DINOv2.
        image_size: The backbone's input size in pixels. By default, the largest that the time budget allows. With
            an anomaly model, the input has the images' aspect ratio and about the area of a square of this size.
        patches: Whether to also fit a patch-level anomaly model, for defects that cover a small part of an image. If
            unset, one is fitted if the images look alike.
        seed: The random seed of the adapter's weights and batches.
        classes: A text file with one class name per line. Only the images of these classes are used.
        path_column: The manifest's column of image paths. It is detected if unset.
        label_column: The manifest's column of labels. It is detected if unset.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The training device, such as `"cpu"` or `"cuda:0"`. By default, the best available one.

    Returns:
        The adapted encoder.

    Raises:
        TwinviewError: If an argument is invalid, the pretrained model is unavailable, or `out` holds a different run.
    """
    user_config = read_user_config({"time": time, "init": init, "image_size": image_size, "seed": seed})
    all_images = load_dataset(
        data, classes, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    )
    method = AdaptationMethod(user_config, validate_argument("patches", patches, bool | None))
    return run_training(method, all_images.select_pretraining_images(), out, device).model
