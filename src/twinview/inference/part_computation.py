"""The computation of parts in every process, and their transfer to the main process, which stores them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from twinview.checkpoint.serialization import compute_tensor_digest
from twinview.config.types import Precision
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.parallel_decoder import IMAGE_METADATA_DTYPE, ParallelDecoder
from twinview.distributed.process_group import DistributedContext
from twinview.feature_cache import forward_with_maps
from twinview.inference.result_table import ColumnFunction, Columns, PartSummary, PartTable, ResultTable
from twinview.models.embedding import forward_batches, select_batch_size
from twinview.models.encoder import Encoder
from twinview.models.input_batches import load_uncached_batches
from twinview.utils.progress import track_progress

# A part is what an interrupted process loses. Its size is limited by the memory for its results, and on a CPU also by
# the time that its input pixels take.
MAX_PART_SIZE = 10_000
MAX_CPU_PART_PIXELS = 1 << 26


@dataclass(frozen=True)
class Computation:
    """What a command computes for each image.

    Attributes:
        model: The model.
        precision: The inference precision.
        compute_columns: Converts backbone features to the columns after `path`.
        settings: Every other value that the columns depend on, apart from the images.
        with_maps: Whether to add the columns `anomaly_map`, which is flattened, and the image's `width` and `height`.
    """

    model: Encoder
    precision: Precision
    compute_columns: ColumnFunction
    settings: tuple[object, ...]
    with_maps: bool = False

    @property
    def max_part_size(self) -> int:
        """The maximum number of images in one part."""
        if self.model.device.type != "cpu":
            return MAX_PART_SIZE
        height, width = self.model.spec.input_shape
        return max(1, min(MAX_PART_SIZE, MAX_CPU_PART_PIXELS // (height * width)))

    def create_empty_columns(self) -> Columns:
        """Return `path` and the result of `compute_columns`, with their types and no rows."""
        columns = self.compute_columns(np.ones((1, self.model.backbone_dim), np.float32))
        return {"path": [], **{name: column[:0] for name, column in columns.items()}}


def compute_model_digest(model: Encoder) -> str:
    """Hash all that a model's outputs depend on: its config, its weights and the type of its device.

    Args:
        model: The model.

    Returns:
        32 hexadecimal digits.
    """
    tensors = list(model.state_dict().values())
    if not model.builder.is_rebuildable:
        tensors += model.forward_test_image()  # The code of a custom backbone can change while its weights do not.
    return compute_tensor_digest((model.spec, model.device.type), tensors)


def compute_part(
    computation: Computation, summary: PartSummary, images: ImageDataset, worker_count: int, use_autotune: bool
) -> tuple[PartSummary, Columns]:
    """Decode the images of a part and compute their rows, without any cache.

    Args:
        computation: What to compute.
        summary: The part, before any image has failed.
        images: Its images.
        worker_count: The number of threads or processes that decode.
        use_autotune: Whether to enable cuDNN's autotuner.

    Returns:
        The summary with the unreadable images, and the rows of the others.
    """
    model = computation.model
    decoder = ParallelDecoder(images, model.spec.create_preprocessing({}), worker_count)
    batches = load_uncached_batches(decoder, select_batch_size(model, model.spec.image_size), model.device)
    forward = forward_with_maps if computation.with_maps else None
    map_size = int(np.prod(model.get_anomaly_detector().map_shape)) if computation.with_maps else 0
    outputs = np.empty((len(images), model.backbone_dim + map_size), np.float32)
    for indices, batch_outputs in forward_batches(model, batches, computation.precision, use_autotune, forward):
        outputs[indices] = batch_outputs

    readable_indices = np.flatnonzero(decoder.metadata["width"])
    columns = computation.create_empty_columns()
    if len(readable_indices):
        columns = computation.compute_columns(outputs[readable_indices, : model.backbone_dim])
        columns = {"path": [images.paths[index] for index in readable_indices.tolist()], **columns}
    if computation.with_maps:
        columns["anomaly_map"] = outputs[readable_indices, model.backbone_dim :]
        columns |= {name: decoder.metadata[name][readable_indices] for name in ("width", "height")}
    failures = {images.paths[index]: reason for index, reason in sorted(decoder.failures.items())}
    return replace(summary, row_count=len(readable_indices), failures=failures), columns


def restore_decoded_dataset(table: ResultTable, dataset: ImageDataset, model: Encoder) -> DecodedDataset:
    """Describe the images of a table without decoding them again. Their pixels are decoded on demand.

    Args:
        table: The results of a computation `with_maps`.
        dataset: All images of the command.
        model: The model that computed them.

    Returns:
        The image of each row. Its metadata has the size only.
    """
    metadata = np.zeros(table.row_count, IMAGE_METADATA_DTYPE)
    for name, column in table.read_columns(["width", "height"]).items():
        metadata[name] = column
    indices = table.find_source_indices(dataset)
    preprocessing = model.spec.create_preprocessing({})
    return DecodedDataset(dataset.select_subset(indices), preprocessing, metadata, table.skipped, indices, None)


def store_parts[Part](
    parts: Iterator[tuple[PartSummary, Part]],
    table: PartTable[Part] | None,
    shard_count: int,
    distributed: DistributedContext,
) -> None:
    """Compute and store parts in rounds of one per process, until no process has any left.

    Args:
        parts: Computes this process's parts as it is advanced.
        table: The destination in the main process, and None in the others.
        shard_count: The number of shards of all processes, for the progress display.
        distributed: The processes, all of which must call this function.

    Raises:
        TwinviewError: If a part cannot be written, or another process has exited.
    """
    finished_shard_count = sum(1 / part.part_count for part in table.summaries.values()) if table else 0.0
    with track_progress("Embedding") as report_progress:
        while True:
            report_progress(finished_shard_count / shard_count)
            received_parts = [part for part in distributed.gather_objects(next(parts, None)) if part is not None]
            for summary, part in received_parts:
                assert table is not None
                table.add_part(summary, part)
                finished_shard_count += 1 / summary.part_count
            # This also keeps a process from starting a part before its previous one is stored.
            if not distributed.broadcast_object(bool(received_parts)):
                return
