"""The page of `cluster`: an embedding map, and one section for each cluster."""

import numpy as np

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.image_dataset import ImageDataset
from twinview.feature_cache import CachedFeatures
from twinview.ops.standardization import standardize_and_normalize
from twinview.reporting.image_grid import compute_tsne_layout
from twinview.reporting.review.model import Item, MapCell, ReviewPage, Section, Summary, create_excluded_section
from twinview.reporting.review.writer import write_review_page
from twinview.utils.output_file import OutputFile
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import Array, IntArray

# Above this number of images, each cluster omits the same fraction of them, from the middle of its order.
MAX_SHOWN_IMAGE_COUNT = 20_000
# The t-SNE map shows a sample that fits on one screen.
MAP_SAMPLE_SIZE = 400
MAP_MAX_COLUMNS = 26

INSTRUCTIONS = (
    "Name a cluster to label its unlabeled images. Existing labels stay, and images in val or test get none. "
    "To give one image another label, select it and press that class's key. "
    "The labels that a name assigns are trained on, but cannot measure accuracy."
)
CLUSTER_DESCRIPTION = "From the most typical image to the least. The last ones are the likeliest to need another label."


def write_cluster_page(
    output: OutputFile, dataset: ImageDataset, features: CachedFeatures, assignments: IntArray, similarities: Array
) -> None:
    """Write a page on which naming a cluster labels its images.

    Args:
        output: The HTML file to write.
        dataset: All images, including unreadable ones.
        features: The features of the N readable images.
        assignments: Cluster indices of shape (N,), where 0 is the largest cluster.
        similarities: Each image's cosine similarity to its centroid, of shape (N,).

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    manifest = ReviewManifest.from_dataset(dataset, features.model, features.decoded)
    rows = np.array(manifest.find_rows(features.images))
    clusters = np.split(np.lexsort([-similarities, assignments]), np.bincount(assignments).cumsum()[:-1])
    shown_clusters = [_select_extremes(members, MAX_SHOWN_IMAGE_COUNT / len(features)) for members in clusters]
    sections = [
        Section(
            f"Cluster {index + 1}",
            CLUSTER_DESCRIPTION,
            [Item(row) for row in rows[shown_members].tolist()],
            omitted_count=len(members) - len(shown_members),
            cluster_rows=rows[members].tolist(),
        )
        for index, (members, shown_members) in enumerate(zip(clusters, shown_clusters, strict=True))
    ]
    page = ReviewPage(
        f"Clusters of {dataset.name}",
        manifest,
        Summary([INSTRUCTIONS], features.decoded.skipped),
        [*sections, *create_excluded_section(manifest)],
        map_cells=_create_map_cells(features, shown_clusters),
    )
    write_review_page(output, page, features.model)


def _select_extremes(members: IntArray, shown_fraction: float) -> IntArray:
    """Keep `shown_fraction` of a cluster, and at least one image: half from each end of its order."""
    shown_count = max(1, int(shown_fraction * len(members)))
    if shown_count >= len(members):
        return members
    return np.delete(members, slice(shown_count - shown_count // 2, len(members) - shown_count // 2))


def _create_map_cells(features: CachedFeatures, clusters: list[IntArray]) -> list[MapCell]:
    """Lay out a sample of the images that the sections show."""
    items = [(index, position) for index, members in enumerate(clusters) for position in range(len(members))]
    sample = sample_indices(len(items), MAP_SAMPLE_SIZE)
    embeddings = standardize_and_normalize(features.to_tensor(np.concatenate(clusters)[sample]))
    layout = compute_tsne_layout(embeddings.cpu(), MAP_MAX_COLUMNS)
    return [
        MapCell(*items[item_index], *divmod(cell_index, layout.column_count))
        for item_index, cell_index in zip(sample.tolist(), layout.cell_indices.tolist(), strict=True)
    ]
