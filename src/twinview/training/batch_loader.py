"""The images and augmented views of each training step, as a function of the seed and the step number alone."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.config.recipe import Recipe
from twinview.config.schema import AugmentationConfig
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.preprocessing import compute_relative_crop_boxes
from twinview.models.input_batches import convert_to_model_input
from twinview.training.custom_components import AugmentFunction, apply_custom_augment, fork_seeded_rng
from twinview.transforms import multi_view
from twinview.transforms.parameters import ViewParameters, create_crop_parameters, sample_view_parameters
from twinview.utils import hardware
from twinview.utils.device_transfer import HostToDeviceTransfer, stage_array
from twinview.utils.prefetch import prefetch_map
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import Array, IntArray

PREFETCH_STEP_COUNT = 2  # Enough to hide the host's work on a batch, while few batches hold pinned memory.
# A dataset smaller than this fraction of free GPU memory stays on the GPU. The rest is left for activations.
MAX_RESIDENT_MEMORY_FRACTION = 0.3
UPLOAD_CHUNK_SIZE = 1024  # Images per copy to the GPU, so that the host never holds the whole dataset.
TORCH_SEED_LIMIT = 1 << 62  # Seeds for torch are drawn below this value, which fits a signed 64-bit integer.
PRECOMPUTED_VIEWS_KEY = "views"


class RandomStream(IntEnum):
    """Independent random streams derived from a run's seed. Changing a value changes the result of every run."""

    EPOCH_ORDER = 0
    AUGMENTATION = 1
    FIXED_SAMPLE = 2
    FORWARD_PASS = 3
    LOCAL_VIEWS = 4


class Batch(NamedTuple):
    """The input of one training step.

    Attributes:
        indices: Dataset indices of the whole batch, of shape (B,).
        pixels: Images of this process's shard, of shape (B_local, H, W, C).
        augmentation_parameters: For the V global views, tensors of shape (V, B_local, ...).
        local_view_parameters: The same for each group of local views, which have another size.
    """

    indices: Tensor
    pixels: Tensor
    augmentation_parameters: ViewParameters
    local_view_parameters: tuple[ViewParameters, ...] = ()


class BatchLoader:
    """Loads batches, and augments them on the training device as the recipe specifies.

    Args:
        decoded: The training images.
        recipe: Gives the batch size, seed and augmentation.

    Attributes:
        yields_features: Whether views are cached features, which go to the adapter's head and skip the backbone.
        batch_size: Images per step over all processes.
        steps_per_epoch: Number of full batches in the dataset. The remaining images differ from epoch to epoch.
        view_size: Current height and width of the views. The trainer increases it if the recipe has `growing_views`.
    """

    yields_features = False

    def __init__(self, decoded: DecodedDataset, recipe: Recipe) -> None:
        self.decoded = decoded
        self.recipe = recipe
        self.batch_size = min(recipe.batch_size, len(decoded))
        self.steps_per_epoch = len(decoded) // self.batch_size
        self.view_size = recipe.training_size
        self._permutations_by_epoch: dict[int, IntArray] = {}  # Holds only the current epoch.

    @property
    def is_capturable(self) -> bool:
        """Whether a step has one call of `create_views`, which can be compiled and captured in a CUDA graph."""
        return not self.recipe.local_views

    def get_batch_indices(self, step: int) -> IntArray:
        """Select the images of one step.

        Args:
            step: Zero-based step number.

        Returns:
            Dataset indices of shape (B,), from a permutation that changes with each epoch.
        """
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        permutation = self._permutations_by_epoch.get(epoch)
        if permutation is None:
            permutation = self._create_rng(RandomStream.EPOCH_ORDER, epoch).permutation(len(self.decoded))
            self._permutations_by_epoch = {epoch: permutation}
        return permutation[batch_index * self.batch_size : (batch_index + 1) * self.batch_size]

    def iterate_batches(self, first_step: int, local_slice: slice, device: torch.device) -> Generator[Batch]:
        """Load batches indefinitely. A thread prepares the next ones while the device computes.

        Args:
            first_step: Zero-based number of the first step.
            local_slice: This process's shard of each batch.
            device: The training device.

        Yields:
            One batch for each step, on `device`.
        """
        resident_pixels = self._upload_dataset(device) if self._fits_on_gpu(device) else None

        def stage_batch(step: int) -> tuple[list[list[str]], list[Tensor]]:
            indices = self.get_batch_indices(step)
            # Every process samples parameters for the whole batch, so that the process count does not affect them.
            groups = self._sample_view_groups(indices, step)
            pixels = self.decoded[indices[local_slice]] if resident_pixels is None else np.empty(0)
            arrays = [
                indices,
                pixels,
                *(values[:, local_slice].numpy() for group in groups for values in group.values()),
            ]
            return [list(group) for group in groups], [stage_array(array, device) for array in arrays]

        def gather_pixels(indices: Tensor, pixels: Tensor, *parameter_values: Tensor) -> list[Tensor]:
            if resident_pixels is not None:
                pixels = resident_pixels[indices[local_slice]]
            return [indices, pixels, *parameter_values]

        steps = itertools.count(first_step)
        with closing(prefetch_map(stage_batch, steps, thread_count=1, depth=PREFETCH_STEP_COUNT)) as staged_batches:
            for names_by_group, tensors in staged_batches:
                # The transfer starts in this thread, since the loader stream may be capturing a CUDA graph while
                # `stage_batch` runs.
                indices, pixels, *parameter_values = HostToDeviceTransfer(tensors, device, gather_pixels).wait()
                value_iterator = iter(parameter_values)
                global_group, *local_groups = (
                    {name: next(value_iterator) for name in names} for names in names_by_group
                )
                yield Batch(indices, pixels, global_group, tuple(local_groups))

    def create_views(self, pixels: Tensor, parameters: ViewParameters) -> Tensor:
        """Augment the images of a batch.

        Args:
            pixels: Shape (B, H, W, C).
            parameters: Tensors of shape (V, B, ...).

        Returns:
            Views of shape (V, B, C, view_size, view_size).
        """
        return multi_view.generate_views(pixels, parameters, self.view_size, self.recipe.interpolation)

    def create_local_views(self, pixels: Tensor, parameters: ViewParameters) -> Tensor:
        """Generate one group of local views.

        Args:
            pixels: Shape (B, H, W, C).
            parameters: Tensors of shape (L, B, ...).

        Returns:
            Views of shape (L, B, C, size, size).
        """
        return multi_view.generate_views(pixels, parameters, self.recipe.local_size, self.recipe.interpolation)

    def get_sample_indices(self, count: int) -> IntArray:
        """Select a fixed sample of the images, for initialization, monitoring and reports.

        Args:
            count: Maximum number of images.

        Returns:
            Dataset indices that depend only on the seed. A smaller sample is a prefix of a larger one.
        """
        return sample_indices(len(self.decoded), count, seed=self._create_rng(RandomStream.FIXED_SAMPLE))

    def create_sample_views(self, indices: IntArray, view_count: int, device: torch.device, *substream: int) -> Tensor:
        """Augment images as training does, at the final view size, without affecting the training batches.

        Args:
            indices: Dataset indices of shape (N,).
            view_count: Number of views V of each image.
            device: Device of the result.
            *substream: Different values give independent augmentations.

        Returns:
            Views of shape (V, N, C, H, W).
        """
        rng = self._create_rng(RandomStream.FIXED_SAMPLE, *substream)
        parameters = self._sample_parameters(indices, rng, replace(self.recipe, views=view_count))
        pixels = torch.from_numpy(self.decoded[indices])
        views = multi_view.generate_views(pixels, parameters, self.recipe.training_size, self.recipe.interpolation)
        return views.to(device)

    def create_sample_local_views(self, indices: IntArray) -> Tensor:
        """Generate local views as training does, for display. The recipe must have `local_views`.

        Args:
            indices: Dataset indices of shape (N,).

        Returns:
            CPU tensor of shape (L, N, C, size, size).
        """
        _, parameters = self._sample_view_groups(indices, step=0)
        return self.create_local_views(torch.from_numpy(self.decoded[indices]), parameters)

    def create_evaluation_views(self, indices: IntArray, image_size: int) -> Tensor:
        """Crop and resize images as inference does, but from the decoded training pixels.

        Args:
            indices: Dataset indices of shape (N,).
            image_size: Height and width of the result.

        Returns:
            CPU tensor of shape (N, C, image_size, image_size).
        """
        center_crop = self.recipe.center_crop if self.recipe.fit == "crop" else None
        parameters = create_crop_parameters(compute_relative_crop_boxes(self._get_aspect_ratios(indices), center_crop))
        pixels = torch.from_numpy(self.decoded[indices])
        return multi_view.generate_views(pixels, parameters, image_size, self.recipe.interpolation)[0]

    def _sample_view_groups(self, indices: IntArray, step: int) -> list[ViewParameters]:
        """Sample the parameters of the global views and, with multi-crop, of the local views."""
        recipe = self.recipe
        groups = [self._sample_parameters(indices, self._create_rng(RandomStream.AUGMENTATION, step), recipe)]
        if recipe.local_views:
            config = replace(recipe, views=recipe.local_views, crop_min=recipe.local_crop_min, one_branch=False)
            rng = self._create_rng(RandomStream.LOCAL_VIEWS, step)
            groups.append(self._sample_parameters(indices, rng, config, recipe.local_crop_max))
        return groups

    def _sample_parameters(
        self, indices: IntArray, rng: np.random.Generator, config: AugmentationConfig, crop_max: float = 1.0
    ) -> ViewParameters:
        num_channels = self.decoded.preprocessing.num_channels
        return sample_view_parameters(config, self._get_aspect_ratios(indices), num_channels, rng, crop_max)

    def _get_aspect_ratios(self, indices: IntArray) -> Array:
        if self.recipe.fit == "crop":
            return self.decoded.get_aspect_ratios(indices)
        # Inference resizes the whole image to a square, so training crops are taken from that square.
        return np.ones(len(indices))

    def _create_rng(self, stream: RandomStream, *substream: int) -> np.random.Generator:
        return np.random.default_rng([self.recipe.seed, stream, *substream])

    def _fits_on_gpu(self, device: torch.device) -> bool:
        if device.type != "cuda":
            return False
        return self.decoded.nbytes < MAX_RESIDENT_MEMORY_FRACTION * hardware.get_free_memory_bytes(device)

    def _upload_dataset(self, device: torch.device) -> Tensor:
        image_count = len(self.decoded)
        first_image = torch.from_numpy(self.decoded[np.arange(1)])[0]
        pixels = torch.empty(image_count, *first_image.shape, dtype=first_image.dtype, device=device)
        for start in range(0, image_count, UPLOAD_CHUNK_SIZE):
            stop = min(start + UPLOAD_CHUNK_SIZE, image_count)
            pixels[start:stop] = torch.from_numpy(self.decoded[np.arange(start, stop)])
        torch.cuda.synchronize(device)  # The loader stream reads the result.
        return pixels


class PrecomputedViewLoader(BatchLoader, ABC):
    """A loader whose views are complete before the step. A batch carries them as its augmentation parameters."""

    @property
    @override
    def is_capturable(self) -> bool:
        return False

    @abstractmethod
    def generate_views(
        self, indices: IntArray, view_count: int, rng: np.random.Generator, device: torch.device
    ) -> list[Tensor]:
        """Generate the views of a batch.

        Args:
            indices: Dataset indices of shape (B,).
            view_count: Number of views of each image.
            rng: The only source of randomness, so that resuming is exact.
            device: Device of the result.

        Returns:
            For each group of V views of one size, a tensor of shape (V, B, ...). The first holds the global views.
        """

    @override
    def iterate_batches(self, first_step: int, local_slice: slice, device: torch.device) -> Generator[Batch]:
        for step in itertools.count(first_step):
            indices = self.get_batch_indices(step)
            rng = self._create_rng(RandomStream.AUGMENTATION, step)
            groups = [views[:, local_slice] for views in self.generate_views(indices, self.recipe.views, rng, device)]
            empty_pixels = groups[0][0, :, :0]  # Gradient caching reads the shard size from its length.
            global_group, *local_groups = ({PRECOMPUTED_VIEWS_KEY: views} for views in groups)
            yield Batch(torch.from_numpy(indices).to(device), empty_pixels, global_group, tuple(local_groups))

    @override
    def create_views(self, pixels: Tensor, parameters: ViewParameters) -> Tensor:
        return parameters[PRECOMPUTED_VIEWS_KEY]

    @override
    def create_local_views(self, pixels: Tensor, parameters: ViewParameters) -> Tensor:
        return parameters[PRECOMPUTED_VIEWS_KEY]

    @override
    def create_sample_views(self, indices: IntArray, view_count: int, device: torch.device, *substream: int) -> Tensor:
        rng = self._create_rng(RandomStream.FIXED_SAMPLE, *substream)
        global_views, *local_groups = self.generate_views(indices, view_count, rng, device)
        resized_groups = [
            F.interpolate(views.flatten(0, 1), global_views.shape[-2:], mode="bilinear").unflatten(0, views.shape[:2])
            for views in local_groups
        ]
        return torch.cat([global_views, *resized_groups])[:view_count]


class CustomAugmentationLoader(PrecomputedViewLoader):
    """A loader that generates views with a user-supplied function.

    Args:
        decoded: The training images.
        recipe: Gives the batch size, seed and number of views.
        augment: Maps images of shape (B, C, H, W) to one view of each, or to a list of all their views.
    """

    def __init__(self, decoded: DecodedDataset, recipe: Recipe, augment: AugmentFunction) -> None:
        super().__init__(decoded, recipe)
        self.augment = augment

    @override
    @torch.no_grad()
    def generate_views(
        self, indices: IntArray, view_count: int, rng: np.random.Generator, device: torch.device
    ) -> list[Tensor]:
        images = convert_to_model_input(self.decoded[indices], device)
        augment = self.augment.to(device) if isinstance(self.augment, torch.nn.Module) else self.augment
        views: list[Tensor] = []
        with fork_seeded_rng(device, int(rng.integers(TORCH_SEED_LIMIT))):
            while len(views) < view_count:
                views += apply_custom_augment(augment, images)
        # Only consecutive views are grouped, because a custom loss receives them in the user's order.
        return [torch.stack(list(group)) for _, group in itertools.groupby(views, key=lambda view: view.shape)]


def create_batch_loader(decoded: DecodedDataset, recipe: Recipe, augment: AugmentFunction | None = None) -> BatchLoader:
    """Create the loader for training on augmented images.

    Args:
        decoded: The training images.
        recipe: Gives the batch size, seed and built-in augmentation.
        augment: A user-supplied function that replaces the built-in augmentation.

    Returns:
        A `CustomAugmentationLoader` if `augment` is set, or else a `BatchLoader`.
    """
    if augment is None:
        return BatchLoader(decoded, recipe)
    return CustomAugmentationLoader(decoded, recipe, augment)
