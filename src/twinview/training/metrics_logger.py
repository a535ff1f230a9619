"""Logging of training metrics to the run directory, the progress display and callbacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from twinview.checkpoint.metadata import MetricsRecord, RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.errors import require_extra
from twinview.optim.lr_scheduler import TrainingSchedule
from twinview.training import diagnostics
from twinview.utils.logging import logger

TENSORBOARD_DIRECTORY_NAME = "tensorboard"

MetricsCallback = Callable[[MetricsRecord], object]


class MetricsLogger:
    """Writes metrics records, and warns once if they show that training is failing. Only the main process has one.

    Args:
        run: The directory whose metrics file is extended.
        metadata: The run's metadata, on which the warning depends.
        callbacks: Each receives a copy of every record.

    Attributes:
        status_line: A summary of the latest record, for the progress display.
    """

    def __init__(self, run: RunDirectory, metadata: RunMetadata, callbacks: Sequence[MetricsCallback]) -> None:
        self.status_line = ""
        self._run = run
        self._metadata = metadata
        self._callbacks = callbacks
        self._has_warned = False
        self._knn_status = ""  # Most records have no kNN accuracy, so the latest one stays on display.

    def log_metrics(self, metrics: MetricsRecord, schedule: TrainingSchedule) -> None:
        """Append a record to the metrics file, and pass it to the callbacks.

        Args:
            metrics: The record of one step.
            schedule: The current schedule, which tells how early in the run that step is.
        """
        if not self._has_warned:
            warning = diagnostics.get_early_warning(metrics, schedule.warmup_steps, schedule.steps, self._metadata)
            if warning:
                logger.warning(f"Step {metrics['step']:,}: {warning}")
                self._has_warned = True
        self._run.append_metrics(metrics)
        for callback in self._callbacks:
            callback(dict(metrics))
        if "knn_top1" in metrics:
            self._knn_status = f", kNN {metrics['knn_top1']:.1f}%"
        self.status_line = format_status_line(metrics) + self._knn_status


def format_status_line(metrics: MetricsRecord) -> str:
    """Summarize a metrics record in one line.

    Args:
        metrics: Must have "views_per_second" and "loss". The other metrics depend on the objective.

    Returns:
        Text such as "1,200 views/s, loss 2.10 (chance 6.24), top-1 55%".
    """
    loss = f"loss {metrics['loss']:.2f}"
    if "chance" in metrics:
        loss += f" (chance {metrics['chance']:.2f})"
    parts = [f"{metrics['views_per_second']:,.0f} views/s", loss]
    if "top1" in metrics:
        parts.append(f"top-1 {metrics['top1']:.0%}")
    if "cosine" in metrics:
        parts.append(f"cosine similarity to the teacher {metrics['cosine']:.2f}")
    if "mean_rank" in metrics:
        parts.append(f"top-5 {metrics['top5']:.0%}, mean rank {metrics['mean_rank']:.1f}")
    return ", ".join(parts)


@contextmanager
def open_tensorboard_logger(run: RunDirectory) -> Iterator[MetricsCallback]:
    """Create a callback that writes every metric as a TensorBoard scalar.

    Args:
        run: The directory in which the event files are written.

    Yields:
        The callback, which is valid until the block exits.

    Raises:
        TwinviewError: If TensorBoard is not installed.
    """
    with require_extra("tensorboard", "Logging to TensorBoard"):
        from torch.utils.tensorboard.writer import SummaryWriter
    with ExitStack() as stack:

        @cache
        def get_writer() -> SummaryWriter:
            # A writer creates its directory, which must not happen before the run directory has been validated.
            writer: SummaryWriter = stack.enter_context(SummaryWriter(run.path / TENSORBOARD_DIRECTORY_NAME))
            return writer

        def write_scalars(metrics: MetricsRecord) -> None:
            for name, value in metrics.items():
                get_writer().add_scalar(name, value, metrics["step"])

        yield write_scalars
