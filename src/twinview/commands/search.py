"""The `search` command."""

from typing import TypedDict

from twinview.checkpoint.loading import EncoderLike, resolve_encoder
from twinview.commands.result import create_result
from twinview.commands.types import AnnotationsPath, FrameRate, ImageSize, LabelColumn, Overwrite, PathColumn
from twinview.config.types import PositiveInt
from twinview.curation.similarity_search import SearchHits, find_similar_images
from twinview.data.factory import DataSource, load_dataset, load_unlabeled_dataset
from twinview.reporting.image_grid import IMAGE_GRID_SUFFIXES, create_search_grid, save_image
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument


class SearchMatch(TypedDict):
    """One image that is similar to a query.

    Attributes:
        path: The image.
        similarity: The cosine similarity of its embedding to the query's.
    """

    path: str
    similarity: float


class QueryResult(TypedDict):
    """The matches of one query.

    Attributes:
        query: The query image's path.
        matches: The nearest images, in descending order of similarity.
    """

    query: str
    matches: list[SearchMatch]


class SearchResult(TypedDict):
    """The result of `search`.

    Attributes:
        results: One entry for each readable query.
        out: The file that was written, if any.
        skipped: The reason for each file that could not be used, by path.
    """

    results: list[QueryResult]
    out: str | None
    skipped: dict[str, str]


@manage_cpu_resources
def search(
    model: EncoderLike,
    data: DataSource,
    query: DataSource,
    *,
    top: int = 10,
    out: PathLike | None = None,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> SearchResult:
    """Find the images that are most similar to each query, by the cosine similarity of their embeddings.

    Args:
        model: A run directory, a model file, the name of a pretrained model, or an `Encoder`.
        data: The images to search: a directory, a manifest, or images in memory.
        query: One image, or several in any form that `data` accepts.
        top: The number of matches for each query.
        out: An image grid (.png or .jpg) that shows each query beside its matches.
        image_size: The input resolution in pixels. By default it is the model's own.
        path_column: The manifest column that holds the image paths. By default it is detected.
        label_column: The manifest column, or columns, that hold the labels. By default they are detected.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to run on, such as "cpu" or "cuda". By default it is the fastest available.
        overwrite: Replace `out` even if twinview did not write it or it has been edited.

    Returns:
        The matches of each query.

    Raises:
        TwinviewError: If `top` is not positive, the model or the images cannot be read, or `out` cannot be written.
    """
    top = validate_argument("top", top, PositiveInt)
    query_dataset = load_unlabeled_dataset(query, path_column)
    dataset = load_dataset(
        data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    ).drop_repeated_paths()
    output = None
    if out is not None:
        output = OutputFile.from_argument(
            out, IMAGE_GRID_SUFFIXES, overwrite, dataset.iterate_input_files(), query_dataset.iterate_input_files()
        )
    hits = find_similar_images(resolve_encoder(model, device, image_size), dataset, query_dataset, top)

    if output:
        save_image(create_search_grid(hits), output)
    result = SearchResult(
        results=[_create_query_result(hits, query_index) for query_index in range(len(hits.queries))],
        out=str(output.path) if output else None,
        skipped=hits.database.skipped | hits.queries.skipped,
    )
    return create_result("search", result, dataset)


def _create_query_result(hits: SearchHits, query_index: int) -> QueryResult:
    indices = hits.indices[query_index].tolist()
    similarities = hits.similarities[query_index].tolist()
    matches = [
        SearchMatch(path=hits.database.images.paths[index], similarity=similarity)
        for index, similarity in zip(indices, similarities, strict=True)
    ]
    return QueryResult(query=hits.queries.images.paths[query_index], matches=matches)
