"""The requirements that all contrastive methods place on a config and a dataset."""

from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError, format_parameter


def validate_contrastive_config(recipe: Recipe, dataset: ImageDataset) -> None:
    """Check that every training sample has a positive and a negative.

    Args:
        recipe: The resolved config.
        dataset: The training images.

    Raises:
        TwinviewError: If there is one view and no memory bank, if all images are in one group, or if groups are to be
            positives and there are none.
    """
    if recipe.total_view_count < 2 and not recipe.bank:
        raise TwinviewError(
            f"With {format_parameter('views', recipe.views)}, an image has no positive. Use at least 2 views, or pass "
            f"{format_parameter('bank', True)}."
        )
    validate_negatives(dataset)
    if recipe.group_role == "positive" and not any(dataset.groups):
        raise TwinviewError(
            f"{format_parameter('group_role', 'positive')} needs groups, and {dataset.name} has none. Use a manifest "
            "with a group column."
        )


def validate_negatives(dataset: ImageDataset) -> None:
    """Check that a loss which ignores the images of an anchor's group still has negatives.

    Args:
        dataset: The training images.

    Raises:
        TwinviewError: If all images are in one group.
    """
    if len(set(dataset.groups)) == 1 and dataset.groups[0]:
        raise TwinviewError(
            f"All images of {dataset.name} are in one group ({dataset.groups[0]!r}), so none has a negative."
        )
