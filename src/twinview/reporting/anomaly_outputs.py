"""The scores of `anomalies`, and the outputs that need each image's anomaly map: heat maps and the page."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping

from twinview.curation.anomaly_scoring import AnomalyScorer
from twinview.data.decoded_dataset import DecodedDataset
from twinview.inference.job import InferenceJob
from twinview.inference.part_computation import Computation, restore_decoded_dataset
from twinview.inference.result_table import Columns, InMemoryTable, ResultTable
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.reporting.heatmaps import assign_heatmap_names, write_heatmaps
from twinview.reporting.review.anomaly_page import MAX_HEATMAP_COUNT, write_anomaly_page
from twinview.utils.output_file import OutputDirectory
from twinview.utils.typing import FloatArray


class AnomalyOutputs:
    """Scores the images of a job, and writes the heat maps and the page from the same pass of the backbone.

    Args:
        job: The images, the processes and the destination.
        model: A model with an anomaly detector.
        false_positive_rate: Selects the threshold.
        heatmap_directory: In the main process, the destination of the heat maps, if any.

    Attributes:
        threshold: The score above which an image is anomalous.
        page: In the main process, the job's destination if it is an HTML file.
    """

    def __init__(
        self, job: InferenceJob, model: Encoder, false_positive_rate: float, heatmap_directory: OutputDirectory | None
    ) -> None:
        self._job = job
        self._model = model
        self._false_positive_rate = false_positive_rate
        self._heatmap_directory = heatmap_directory
        self.threshold = model.get_anomaly_detector().get_threshold(false_positive_rate)
        self.page = job.output if job.output and job.output.suffix == ".html" else None

    def run[Result](self, finish: Callable[[ResultTable], Result]) -> Result:
        """Score the images and write the outputs. All processes must call it.

        Args:
            finish: Called in the main process with the columns `path`, `anomaly_score` and `is_anomalous`.

        Returns:
            The result of `finish`, in every process.
        """
        if self._job.can_use_cache:
            return finish(self._score_with_cache())
        with_maps = self._job.distributed.broadcast_object(bool(self._heatmap_directory or self.page))

        def write_and_finish(table: ResultTable) -> Result:
            if with_maps:
                self._write_from_table(table)
            return finish(table)

        def compute_columns(features: FloatArray) -> Columns:
            return self._create_columns(features[:, self._model.image_feature_dim].copy())

        precision = self._model.default_precision
        computation = Computation(self._model, precision, compute_columns, (self.threshold,), with_maps)
        return self._job.run(computation, write_and_finish)

    def _score_with_cache(self) -> ResultTable:
        decoded = decode_dataset(self._model, self._job.data.dataset)
        scorer = AnomalyScorer(self._model, decoded, MAX_HEATMAP_COUNT if self.page else 0)
        if self._heatmap_directory:
            self._write_heatmaps(decoded, scorer.iterate_maps())
        else:
            scorer.compute_scores()
        if self.page:
            self._write_page(decoded, scorer.scores, scorer.get_highest_maps())
        return InMemoryTable({"path": decoded.images.paths, **self._create_columns(scorer.scores)}, decoded.skipped)

    def _write_from_table(self, table: ResultTable) -> None:
        decoded = restore_decoded_dataset(table, self._job.data.dataset, self._model)
        map_shape = self._model.get_anomaly_detector().map_shape

        def iterate_maps() -> Iterator[tuple[int, FloatArray]]:
            # A view would keep its whole part in memory.
            return enumerate(row.reshape(map_shape).copy() for (row,) in table.iterate_rows(["anomaly_map"]))

        if self._heatmap_directory:
            self._write_heatmaps(decoded, iterate_maps())
        if self.page:
            scores = table.read_columns(["anomaly_score"])["anomaly_score"]
            highest_maps = heapq.nlargest(MAX_HEATMAP_COUNT, iterate_maps(), key=lambda item: scores[item[0]])
            self._write_page(decoded, scores, dict(highest_maps))

    def _create_columns(self, scores: FloatArray) -> Columns:
        return {"anomaly_score": scores, "is_anomalous": scores > self.threshold}

    def _write_heatmaps(self, decoded: DecodedDataset, anomaly_maps: Iterable[tuple[int, FloatArray]]) -> None:
        assert self._heatmap_directory is not None
        names = assign_heatmap_names(self._job.data.dataset)
        write_heatmaps(self._heatmap_directory, names, self._model, decoded, anomaly_maps)

    def _write_page(self, decoded: DecodedDataset, scores: FloatArray, maps: Mapping[int, FloatArray]) -> None:
        assert self.page is not None
        write_anomaly_page(
            self.page, self._job.data.dataset, self._model, decoded, scores, maps, self._false_positive_rate
        )
