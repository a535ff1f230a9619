"""The mechanism that `embed`, `predict` and `anomalies` share. The results end up on the main process's disk."""

import io
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from twinview.checkpoint.loading import EncoderLike, list_model_files, load_on_all_ranks, resolve_device
from twinview.data.decoded_dataset import report_failures
from twinview.data.factory import DataSource
from twinview.data.parquet_images import import_pyarrow
from twinview.distributed.process_group import SINGLE_PROCESS, DistributedContext, init_distributed
from twinview.errors import TwinviewError, format_parameter
from twinview.feature_cache import extract_features_streaming
from twinview.inference.part_computation import (
    Computation,
    compute_model_digest,
    compute_part,
    store_parts,
)
from twinview.inference.part_directory import PartDirectory, PartEncoder, lock_part_directory
from twinview.inference.result_files import PARQUET_FEATURE, ArrowConverter, write_result_file
from twinview.inference.result_table import CachedTable, Columns, PartSummary, PartTable, ResultTable, SpooledTable
from twinview.inference.shards import Assignment, ShardedData, assign_shards, compute_fingerprint, iterate_parts
from twinview.models.embedding import MIN_IMAGES_FOR_FUSION, resolve_preprocessing, should_autotune
from twinview.models.encoder import Encoder
from twinview.utils import atomic_io, cpu, hardware
from twinview.utils.local_paths import parse_local_path
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import PathLike

# The other processes wait while the main one fits a model or writes a large file. They notice its exit at once.
COLLECTIVE_TIMEOUT = timedelta(days=1)
# Part of every fingerprint. Increment it when the columns or the footer of a part change.
PART_FORMAT_VERSION = 1


class InferenceJob:
    """One command's model, images, destination and processes. `open_inference_job` creates it.

    Attributes:
        distributed: The processes. All must call the methods in the same order, except `write_table`.
        data: The images.
        output: In the main process, the destination if `out` is a file.
        part_directory: The destination if `out` is a directory.
    """

    def __init__(
        self,
        distributed: DistributedContext,
        data: ShardedData,
        device: torch.device,
        overwrite: bool,
        stack: ExitStack,
    ) -> None:
        self.distributed = distributed
        self.data = data
        self.output: OutputFile | None = None
        self.part_directory: Path | None = None
        self._device = device
        self._overwrite = overwrite
        self._stack = stack

    @property
    def can_use_cache(self) -> bool:
        """Whether the feature cache applies: to one process that neither reads shard files nor writes parts."""
        return self.distributed.world_size == 1 and self.part_directory is None and not self.data.has_shard_files

    def open_output(self, out: PathLike, suffixes: Collection[str], *inputs: Iterable[PathLike]) -> None:
        """Check the destination before any work is done.

        Args:
            out: A file, or a directory with a trailing slash. A `Path` drops that, so an existing directory counts too.
            suffixes: The extensions of the files that the command writes.
            *inputs: The command's input files, apart from those of `data`.

        Raises:
            TwinviewError: If `out` is neither, cannot be written or must not be replaced.
        """
        path = parse_local_path("out", out)
        if os.fspath(out).endswith(("/", os.sep)) or (path.suffix.lower() not in suffixes and path.is_dir()):
            self.part_directory = path
        elif path.suffix.lower() not in suffixes:
            raise TwinviewError(
                f"The output must be a file name that ends in {' or '.join(suffixes)}, or a directory name that ends "
                f"in /; got {format_parameter('out', out)}."
            )

        def open_destination() -> None:
            if self.part_directory is not None:
                self._stack.enter_context(lock_part_directory(path))
                return
            self.output = OutputFile(path, self._overwrite, self.data.iterate_input_files(), *inputs)
            if self.output.suffix == ".parquet":
                import_pyarrow(PARQUET_FEATURE)

        self.distributed.run_on_main_process(open_destination)

    def load_model(self, model: EncoderLike, image_size: int | None) -> Encoder:
        """Load a model in every process. Only the main process needs its files.

        Args:
            model: An encoder, or anything that `load` accepts.
            image_size: The input size in pixels. The default is the model's.

        Returns:
            The encoder, on this process's device.
        """
        return load_on_all_ranks(model, self._device, self.distributed, image_size)

    def run[Result](
        self, computation: Computation, finish: Callable[[ResultTable], Result], use_cache: bool = True
    ) -> Result:
        """Compute a row for each image.

        Args:
            computation: What to compute.
            finish: Called in the main process with all rows, to write and summarize them.
            use_cache: Whether to use the feature cache if `can_use_cache`.

        Returns:
            The result of `finish`, in every process.

        Raises:
            TwinviewError: If most images are unreadable, the parts of another job are in the way, or a process fails.
        """
        if use_cache and self.can_use_cache:
            features = extract_features_streaming(computation.model, self.data.dataset, computation.precision)
            return finish(CachedTable(features, computation.compute_columns))
        # The default precision depends on the processor, which may differ between nodes.
        computation = replace(computation, precision=self.distributed.broadcast_object(computation.precision))
        self._check_processes_agree(computation.model)
        shard_count = self.data.count_shards(computation.max_part_size)
        table: PartTable[Any] | None = None

        def create_plan() -> tuple[list[list[Assignment]], PartEncoder | None]:
            nonlocal table
            resolve_preprocessing(computation.model, self.data.first_images)
            encoder = None
            if self.part_directory is None:
                table = self._open_spooled_table()
            else:
                encoder = self._create_part_encoder(computation, self.part_directory)
                table = PartDirectory(self.part_directory, encoder, self._overwrite)
            return assign_shards(shard_count, list(table.summaries.values()), self.distributed.world_size), encoder

        def finish_table() -> Result:
            assert table is not None
            failures = table.collect_summaries(self.data.excluded_files)
            report_failures(self.data.name, failures, len(failures), table.row_count + len(failures))
            if isinstance(table, PartDirectory):
                table.mark_complete()
            return finish(table)

        assignments, part_encoder = self.distributed.run_on_main_process(create_plan)
        parts: Iterator[tuple[PartSummary, Any]] = self._compute_parts(computation, assignments[self.distributed.rank])
        if part_encoder and (directory := self.part_directory):
            parts = ((summary, part_encoder.encode_part(summary, columns, directory)) for summary, columns in parts)
        store_parts(parts, table, shard_count, self.distributed)
        return self.distributed.run_on_main_process(finish_table)

    def write_table(self, table: ResultTable, names: Sequence[str]) -> str:
        """Write a table to the destination, unless that is the directory that already holds it.

        Args:
            table: The results.
            names: The columns to write, starting with `path`.

        Returns:
            The path of the destination.
        """
        if self.output is None:
            return f"{self.part_directory}{os.sep}"
        write_result_file(self.output, table, names, self.data.first_images)
        return str(self.output.path)

    def _check_processes_agree(self, model: Encoder) -> None:
        if self.distributed.world_size == 1:
            return
        fingerprints = {
            "data": self.data.compute_listing_fingerprint(),
            "model": compute_fingerprint(model.spec, model.device.type),
        }
        for name, main_fingerprint in self.distributed.broadcast_object(fingerprints).items():
            if fingerprints[name] != main_fingerprint:
                raise TwinviewError(
                    f"{format_parameter(name)} differs between rank 0 and rank {self.distributed.rank}. Every process "
                    f"needs the same {format_parameter(name)} and the same type of device."
                )

    def _create_part_encoder(self, computation: Computation, directory: Path) -> PartEncoder:
        converter = ArrowConverter(self.data.first_images, directory)
        fingerprint = compute_fingerprint(
            PART_FORMAT_VERSION,
            compute_model_digest(computation.model),
            (computation.precision, computation.settings, computation.with_maps, computation.max_part_size),
            (converter.has_boxes, converter.data_directory, self.data.shard_options),
        )
        probe = self._stack.enter_context(atomic_io.create_staging_directory(directory))
        return PartEncoder(converter, fingerprint, self.data.compute_versions(computation.max_part_size), probe.name)

    def _open_spooled_table(self) -> SpooledTable:
        if self.output is None:
            return SpooledTable(io.BytesIO())
        # The system's temporary directory is often small or in memory, so the buffer goes beside the destination.
        directory = self._stack.enter_context(atomic_io.create_staging_directory(self.output.path.resolve().parent))
        return SpooledTable(self._stack.enter_context(tempfile.TemporaryFile(dir=directory)))

    def _compute_parts(
        self, computation: Computation, assignments: Sequence[Assignment]
    ) -> Iterator[tuple[PartSummary, Columns]]:
        max_part_size = computation.max_part_size
        if self.data.has_shard_files or len(self.data.dataset) >= MIN_IMAGES_FOR_FUSION:
            computation = replace(computation, model=computation.model.fuse_batch_norm())
        worker_count = max(1, cpu.get_core_count() // self.distributed.node_context.world_size)
        for summary, images in iterate_parts(self.data, assignments, max_part_size):
            use_autotune = should_autotune(computation.model, len(assignments) * summary.part_count * len(images))
            yield compute_part(computation, summary, images, worker_count, use_autotune)


@contextmanager
def open_inference_job(
    model: EncoderLike,
    data: DataSource,
    out: PathLike | None,
    suffixes: Collection[str],
    source_options: Mapping[str, Any],
    device: hardware.Device,
    overwrite: bool,
    other_inputs: Iterable[PathLike] = (),
) -> Iterator[InferenceJob]:
    """Connect to the other processes, find the images and check the destination.

    Args:
        model: An encoder, or anything that `load` accepts.
        data: Any supported source of images.
        out: A file, or a directory for Parquet parts. If None, this process computes every row on its own.
        suffixes: The extensions of the files that the command writes.
        source_options: The keyword arguments of `load_dataset`.
        device: The requested device, if any.
        overwrite: Whether to replace outputs that twinview did not write, or that were edited.
        other_inputs: Files that `out` must not replace, apart from those of `model` and `data`.

    Yields:
        The job.

    Raises:
        TwinviewError: If an argument is invalid, or `out` must not be replaced.
    """
    torch_device = resolve_device(model, device)
    group = nullcontext(SINGLE_PROCESS) if out is None else init_distributed(torch_device, COLLECTIVE_TIMEOUT)
    with group as distributed, ExitStack() as stack:
        job = InferenceJob(distributed, ShardedData(data, source_options), torch_device, overwrite, stack)
        if out is not None:
            job.open_output(out, suffixes, list_model_files(model), other_inputs)
        yield job
