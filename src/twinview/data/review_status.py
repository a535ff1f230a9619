"""Images that a reviewer marked as excluded or unsure in a manifest."""

from twinview.data.image_dataset import ImageDataset

EXCLUDED = "excluded"
UNSURE = "unsure"


def select_unsure_images(dataset: ImageDataset) -> ImageDataset:
    """Select the images that are marked as unsure.

    Args:
        dataset: Any dataset.

    Returns:
        Those images, of which there may be none. Their labels are in `unsure_labels`.
    """
    return dataset.select_subset(index for index, path in enumerate(dataset.paths) if path in dataset.unsure_labels)
