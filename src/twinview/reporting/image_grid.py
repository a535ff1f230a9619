"""Grids of thumbnails as one image: augmented views, nearest neighbors, and t-SNE layouts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from twinview.curation.similarity_search import SearchHits
from twinview.reporting.thumbnails import create_thumbnail
from twinview.training.batch_loader import BatchLoader
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import Array, IntArray

IMAGE_GRID_SUFFIXES = (".png", ".jpg")
DEFAULT_CELL_SIZE = 96
CELL_GAP_PIXELS = 3
HEADER_GAP_PIXELS = 10  # Separates a first column of source or query images from the others.
MAX_SEARCH_ROWS = 50  # Bounds the height of a grid of search results. The command's result lists every query.

LAYOUT_ASPECT_RATIO = 5 / 3  # Columns per row, to suit a landscape screen.
# t-SNE's perplexity must be well below the number of points, so a small sample gets a third of its size.
MAX_PERPLEXITY = 20
POINTS_PER_PERPLEXITY = 3
TSNE_ITERATIONS = 400  # Fewer than scikit-learn's default, since the positions are rounded to a coarse grid.


class GridLayout(NamedTuple):
    """An assignment of N points to distinct cells of a grid.

    Attributes:
        cell_indices: Each point's cell in row-major order, of shape (N,).
        row_count: The grid's height in cells.
        column_count: The grid's width in cells.
    """

    cell_indices: IntArray
    row_count: int
    column_count: int


def compute_tsne_layout(points: Tensor, max_columns: int) -> GridLayout:
    """Embed points in 2-D with t-SNE, then assign each its own grid cell, so that no thumbnail hides another.

    Args:
        points: Unit vectors of shape (N, D), on the CPU.
        max_columns: The maximum width of the grid in cells.

    Returns:
        The assignment with the least squared displacement.
    """
    # These imports take about a second, and only some pages need them.
    from scipy.optimize import linear_sum_assignment
    from sklearn.manifold import TSNE

    point_count = len(points)
    column_count = min(max_columns, math.ceil(math.sqrt(point_count * LAYOUT_ASPECT_RATIO)))
    row_count = math.ceil(point_count / column_count)
    tsne = TSNE(
        perplexity=min(MAX_PERPLEXITY, point_count / POINTS_PER_PERPLEXITY),
        metric="precomputed",
        init="random",
        max_iter=TSNE_ITERATIONS,
        random_state=0,
    )
    coordinates = tsne.fit_transform((1 - points @ points.T).clamp(min=0).numpy())
    # Ranks spread the points uniformly along each axis, as the cells are.
    positions = (coordinates.argsort(0).argsort(0) + 0.5) / point_count * (row_count, column_count) - 0.5
    cell_positions = torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count)).numpy()
    _, cell_indices = linear_sum_assignment(((positions[:, None] - cell_positions) ** 2).sum(-1))
    return GridLayout(cell_indices, row_count, column_count)


def create_image_grid(
    rows: Sequence[Sequence[Array | None]], cell_size: int = DEFAULT_CELL_SIZE, has_header_column: bool = False
) -> Image.Image:
    """Paste square thumbnails onto a white background.

    Args:
        rows: For each row, images of shape (H, W, C) as for `create_thumbnail`. None leaves a cell empty.
        cell_size: The edge of each thumbnail in pixels.
        has_header_column: Separate the first column from the others.

    Returns:
        An RGB image.
    """
    stride = cell_size + CELL_GAP_PIXELS
    header_gap = HEADER_GAP_PIXELS if has_header_column else 0
    width = max(len(row) for row in rows) * stride + header_gap - CELL_GAP_PIXELS
    grid = Image.new("RGB", (width, len(rows) * stride - CELL_GAP_PIXELS), "white")
    for row_index, row in enumerate(rows):
        for column_index, pixels in enumerate(row):
            if pixels is not None:
                left = column_index * stride + header_gap if column_index else 0
                grid.paste(create_thumbnail(pixels, cell_size, cell_size), (left, row_index * stride))
    return grid


def create_view_grid(loader: BatchLoader, indices: IntArray, view_count: int) -> Image.Image:
    """Show each image without augmentation, followed by augmented views of it.

    Args:
        loader: Supplies the images and the augmentation.
        indices: The images to show, one per row.
        view_count: The number of augmented views in each row. With multi-crop, up to half are local views.

    Returns:
        An RGB image.
    """
    size = min(loader.decoded.preprocessing.shape[:2])
    images = loader.create_evaluation_views(indices, size).permute(0, 2, 3, 1).numpy()  # (N, H, W, C)
    local_views = (
        list(loader.create_sample_local_views(indices)[: view_count // 2]) if loader.recipe.local_views else []
    )
    global_views = loader.create_sample_views(indices, view_count - len(local_views), torch.device("cpu"))
    columns = [views.permute(0, 2, 3, 1).numpy() for views in (*global_views, *local_views)]
    rows = list(zip(images, *columns, strict=True))
    return create_image_grid(rows, has_header_column=True)


def create_search_grid(hits: SearchHits) -> Image.Image:
    """Show each of the first `MAX_SEARCH_ROWS` queries, followed by its hits.

    Args:
        hits: The result of a similarity search.

    Returns:
        An RGB image.
    """
    rows = [
        [*hits.queries[np.array([query_index])], *hits.database[hit_indices.numpy()]]
        for query_index, hit_indices in enumerate(hits.indices[:MAX_SEARCH_ROWS])
    ]
    return create_image_grid(rows, has_header_column=True)


def save_image(image: Image.Image, output: OutputFile) -> None:
    """Write an image atomically, in the format that the file's suffix names.

    Args:
        image: An RGB image.
        output: A file with one of `IMAGE_GRID_SUFFIXES`.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    with output.write_atomically() as temporary_path:
        image.save(temporary_path, "PNG" if output.suffix == ".png" else "JPEG")
