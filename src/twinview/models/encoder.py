"""The encoder module: input standardization, a backbone, an optional adapter, and a head."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Self, overload, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twinview.config.types import OutputLayer, Precision
from twinview.data.factory import DataSource
from twinview.errors import TwinviewError, format_parameter
from twinview.models.adapter import Adapter
from twinview.models.anomaly_detector import AnomalyOutput, PatchAnomalyDetector
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.config import ModelConfig
from twinview.models.conv_bn_fusion import fuse_conv_batch_norm
from twinview.models.embedding import embed_data_source
from twinview.models.eval_mode import use_eval_mode
from twinview.models.feature_maps import FeatureMapExtractor
from twinview.models.onednn import guard_strided_pointwise_convolutions
from twinview.models.ood_detector import SubspaceOODDetector
from twinview.models.projection_head import build_projection_head
from twinview.models.provenance import Provenance
from twinview.models.serving import predict_images
from twinview.models.tasks import SingleLabelTask, Task, create_task
from twinview.utils import cpu, hardware
from twinview.utils.short_repr import format_short_value
from twinview.utils.text import format_count
from twinview.utils.typing import Array, FloatArray

# The test image is the fractional part of a ramp that ends at this prime, which gives varied pixels without an RNG.
TEST_IMAGE_RAMP_END = 997
# On a CPU, the tiles of a batch go through the backbone in chunks of this many pixels, which bounds the activations.
CPU_TILE_CHUNK_PIXELS = 1 << 18


class Encoder(nn.Module):
    """An image encoder or classifier, with the preprocessing that its weights expect.

    Calling it on images of shape (B, C, H, W) in [0, 1] gives the embeddings h of shape (B, D) or, for a classifier,
    logits of shape (B, K). `embed` takes files, and also decodes, resizes and batches them.

    Args:
        spec: The architecture and the preprocessing.
        backbone: A module to use in place of the randomly initialized backbone that `spec` describes.
        seed: Seed of the random weights. The global random state is left unchanged.

    Attributes:
        spec: The architecture and the preprocessing. `spec.bands` is the number of input channels.
        provenance: The model's name, run directory and training images.
        builder: The operations that depend on the type of the backbone.
        backbone: Maps standardized images to backbone features.
        backbone_dim: Length of the backbone features: the image features, followed by any patch summary.
        image_feature_dim: Length of the image features.
        adapter: Maps the image features to h. It is the identity, except in an adapted model or a student.
        anomaly_detector: The patch-level anomaly model, or None.
        patch_summary_dim: The number of columns that `anomaly_detector` appends to h, or 0. A model for tags or
            values also gets its region token.
        embedding_dim: Length of h.
        head: Maps h to the projection z or, in a classifier, to logits.
        ood_detector: A classifier's out-of-distribution detector, or None.

    Raises:
        TwinviewError: If the backbone cannot be built, or rejects the image size or channel count of `spec`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelConfig, backbone: nn.Module | None = None, seed: int = 0) -> None:
        super().__init__()
        self.spec = spec
        self.provenance = Provenance(name=spec.architecture.encoder)
        self.builder = get_backbone_builder(spec.architecture.encoder)
        self.register_buffer("mean", torch.tensor(spec.mean, dtype=torch.float32)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(spec.std, dtype=torch.float32)[:, None, None], persistent=False)
        with _use_seed(seed):
            self.backbone = self.builder.build(spec) if backbone is None else backbone.cpu()
            guard_strided_pointwise_convolutions(self.backbone)
            # A forward pass is the only way to get the feature length that works for every backbone. It also validates
            # the image size.
            part_dims = [part.shape[1] for part in self.eval().forward_test_image()]
            self.anomaly_detector = self._build_anomaly_detector()
            self.image_feature_dim = sum(part_dims)
            self.backbone_dim = self.image_feature_dim
            self.patch_summary_dim = 0
            if (detector := self.anomaly_detector) is not None:
                self.backbone_dim += detector.output_dim
                self.patch_summary_dim = detector.summary_dim if spec.task == "single-label" else detector.output_dim
            self.adapter = self._build_adapter(part_dims)
            self.embedding_dim: int = self.apply_adapter(np.zeros((1, self.backbone_dim), np.float32)).shape[1]
            self.head = self._build_head()
        self.ood_detector: SubspaceOODDetector | None = None
        if spec.ood_subspace_dim:
            self.ood_detector = SubspaceOODDetector(spec.ood_subspace_dim, self.image_feature_dim)
        self.to("cpu").eval()

    @property
    def name(self) -> str:
        """The name that messages and results use for this model."""
        return self.provenance.name

    @property
    def classes(self) -> list[str]:
        """The classes or tags in the order of the logits, or "value". Empty if the model has no supervised head."""
        return list(self.spec.classes)

    @property
    def task(self) -> Task:
        """The conversions between labels and the outputs of a supervised head."""
        return create_task(self.spec)

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.mean.device

    @property
    def default_precision(self) -> Precision:
        """The inference precision, unless the caller chooses one."""
        if self.device.type == "cuda":
            return "fp16"  # It is as fast as bf16, with an eighth of the rounding error.
        if self.spec.has_adapter:
            # The adapter was fitted on features of this precision, which other commands then find in the cache.
            return hardware.get_fastest_precision(self.device)
        return "fp32"

    def forward(self, images: Tensor) -> Tensor:
        """Compute embeddings or, for a classifier, logits.

        Args:
            images: Images of shape (B, C, H, W) in [0, 1].

        Returns:
            The embeddings h of shape (B, D), or logits of shape (B, K).
        """
        embeddings = self.encode(images)
        return self.head(embeddings) if self.spec.classes else embeddings

    def encode(self, images: Tensor) -> Tensor:
        """Compute the embeddings h. A classifier's head is not applied.

        Args:
            images: Images of shape (B, C, H, W) in [0, 1].

        Returns:
            Embeddings of shape (B, D).
        """
        return self.compute_embeddings(self.forward_features(self.standardize(images)))

    def detect_anomalies(self, images: Tensor) -> AnomalyOutput:
        """Score images with the patch-level anomaly model.

        Args:
            images: Images of shape (B, C, H, W) in [0, 1]. They are resized to `spec.input_shape` if necessary.

        Returns:
            The scores (B,), the anomaly maps (B, h, w) and the patch summaries.

        Raises:
            TwinviewError: If the model has no anomaly detector.
        """
        _, output = self.forward_with_anomalies(self.standardize(images))
        return output

    @overload
    def predict_classes(self, logits: Tensor) -> Tensor: ...
    @overload
    def predict_classes(self, logits: Array) -> Array: ...
    def predict_classes(self, logits: Tensor | Array) -> Tensor | Array:
        """Convert a single-label classifier's logits to class indices, with its decision threshold if it has one.

        Args:
            logits: Logits of shape (N, K).

        Returns:
            Indices of shape (N,), as a tensor or an array like `logits`. Below the threshold of the positive class,
            the index is that of the most probable other class.
        """
        if not isinstance(logits, Tensor):
            return self.predict_classes(torch.tensor(logits)).numpy()
        return SingleLabelTask(self.spec).predict_classes(logits)

    @cpu.manage_cpu_resources
    def embed(self, data: DataSource, layer: OutputLayer = "h", precision: Precision | None = None) -> FloatArray:
        """Decode, preprocess and embed images. The network always runs: the feature cache is not used.

        Args:
            data: A directory (read in sorted path order), a CSV manifest, or a sequence of paths, PIL images or arrays.
            layer: "h" for the embeddings, or "z" for the head's outputs.
            precision: "fp32", "bf16" or "fp16". By default it depends on the device and the model.

        Returns:
            A float32 array of shape (N, D), with one row for each readable image.

        Raises:
            TwinviewError: If the images have a channel count that the model does not accept, if most are unreadable, or
                if an unreadable image would misalign the rows with an explicit list.
        """
        return embed_data_source(self, data, layer, precision)

    def predict(self, images: Any) -> dict[str, Any]:
        """Classify in-memory images with low latency. No file is written, and several threads may call it at once.

        Args:
            images: One image, a list of images, or an array of shape (N, H, W, C). An image is a PIL image, an array,
                or the bytes of an encoded file.

        Returns:
            One entry per image, as `twinview.predict` gives for their files: `unfamiliar`, and either `labels` and
            `probabilities` (N, K) or, for regression, `values`, `lower` and `upper`.

        Raises:
            TwinviewError: If the model has no supervised head, or an image cannot be decoded.
        """
        return predict_images(self, images)

    def feature_maps(self) -> FeatureMapExtractor:
        """Wrap the backbone as a module that returns multi-scale feature maps, for detection and segmentation.

        Returns:
            A module that shares this model's weights. Its `strides` and `channels` describe the maps.

        Raises:
            TwinviewError: If no layer of the backbone outputs a feature map.
        """
        extractor = FeatureMapExtractor(self.backbone, self.spec, self.mean, self.std)
        extractor.training = self.training  # `train()` would also overwrite the modes of the backbone's layers.
        return extractor

    def standardize(self, images: Tensor) -> Tensor:
        """Apply the per-channel mean and standard deviation that the backbone expects.

        Args:
            images: Images of shape (B, C, H, W) in [0, 1].

        Returns:
            Images of the same shape, in the backbone's memory format.
        """
        return ((images - self.mean) / self.std).contiguous(memory_format=self._memory_format)

    def forward_features(self, standardized_images: Tensor) -> Tensor:
        """Compute the backbone features, which equal h if the model has no adapter.

        Args:
            standardized_images: The output of `standardize`, of shape (B, C, H, W).

        Returns:
            Features of shape (B, backbone_dim).
        """
        if self.anomaly_detector is not None:
            features, _ = self.forward_with_anomalies(standardized_images)
            return features
        parts = self._forward_all_orientations(standardized_images)
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part.float() for part in parts], dim=1)

    def forward_with_anomalies(self, standardized_images: Tensor) -> tuple[Tensor, AnomalyOutput]:
        """Compute the backbone features and the anomaly detector's output, in one pass of the backbone.

        Args:
            standardized_images: The output of `standardize`, of shape (B, C, H, W).

        Returns:
            Features of shape (B, backbone_dim), and the scores and maps.

        Raises:
            TwinviewError: If the model has no anomaly detector.
        """
        detector = self.get_anomaly_detector()
        image_features, tokens = self.forward_patch_tokens(standardized_images)
        output: AnomalyOutput = detector(tokens)
        return torch.cat([image_features, output.summaries], dim=1), output

    def forward_patch_tokens(self, standardized_images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the backbone on each tile of `spec.anomaly`.

        Args:
            standardized_images: The output of `standardize`. Images are resized to `spec.input_shape` if necessary.

        Returns:
            The image features averaged over the T tiles, of shape (B, image_feature_dim), and the anomaly detector's
            input, of shape (B, T, P, L, D). Both are float32.
        """
        config = self.spec.anomaly
        assert config is not None
        images = standardized_images
        if tuple(images.shape[2:]) != self.spec.input_shape:
            images = F.interpolate(images, self.spec.input_shape, mode="bilinear", antialias=True)
        if config.tile_count > 1:
            tile_height, tile_width = config.tile_shape
            grid = images.reshape(-1, self.spec.bands, config.tile_rows, tile_height, config.tile_columns, tile_width)
            images = grid.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)  # (B * T, C, tile_height, tile_width)
        # An exported graph has a symbolic batch size, and must contain the backbone only once.
        is_chunked = config.tile_count > 1 and self.device.type == "cpu" and not torch.compiler.is_compiling()
        chunk_size = max(1, CPU_TILE_CHUNK_PIXELS // math.prod(config.tile_shape))
        tile_features = []
        tile_tokens = []
        for tiles in images.split(chunk_size) if is_chunked else [images]:
            parts, tokens = self._forward_tiles(tiles)
            tile_features.append(torch.cat([part.float() for part in parts], dim=1))
            tile_tokens.append(tokens.float().flatten(3).permute(0, 3, 1, 2))  # (tiles, P, L, D)
        batch_shape = (-1, config.tile_count)
        image_features = torch.cat(tile_features).unflatten(0, batch_shape).mean(1)
        return image_features, torch.cat(tile_tokens).unflatten(0, batch_shape).contiguous()

    def get_anomaly_detector(self) -> PatchAnomalyDetector:
        """Return `anomaly_detector`.

        Raises:
            TwinviewError: If the model has none.
        """
        if self.anomaly_detector is None:
            raise TwinviewError(
                f"{self.name} has no patch-level anomaly model. Run `adapt` with {format_parameter('patches', True)}."
            )
        return self.anomaly_detector

    def compute_embeddings(self, features: Tensor) -> Tensor:
        """Convert backbone features to h: the adapter's output, followed by any standardized patch summary.

        Args:
            features: Backbone features of shape (B, backbone_dim).

        Returns:
            Embeddings of shape (B, embedding_dim).
        """
        embeddings: Tensor = self.adapter(self.select_image_features(features))
        if not self.patch_summary_dim:
            return embeddings
        detector = self.get_anomaly_detector()
        summaries = features[:, self.image_feature_dim :]
        parts = [embeddings, detector.standardize_summaries(summaries)]
        if self.patch_summary_dim > detector.summary_dim:
            parts.append(detector.standardize_regions(summaries))
        return torch.cat(parts, dim=1)

    def select_image_features(self, features: Tensor) -> Tensor:
        """Remove any patch summary from backbone features. The rest is the input of `adapter` and `ood_detector`.

        Args:
            features: Backbone features of shape (B, backbone_dim).

        Returns:
            Features of shape (B, image_feature_dim).
        """
        return features if self.anomaly_detector is None else features[:, : self.image_feature_dim]

    def forward_test_image(self, image_size: int | None = None) -> list[Tensor]:
        """Run the backbone on one fixed synthetic image, in eval mode.

        Args:
            image_size: Edge length in pixels. Defaults to `spec.image_size`, or to one tile of `spec.anomaly`.

        Returns:
            The parts that `forward_features` concatenates, each of shape (1, D).

        Raises:
            TwinviewError: If the backbone rejects the image, or does not output one tensor.
        """
        anomaly_config = None if image_size else self.spec.anomaly
        image_size = image_size or self.spec.image_size
        cpu.update_cpu_resources()
        try:
            with self.use_eval_mode():
                if anomaly_config is not None:
                    parts, _ = self._forward_tiles(self._create_test_image(*anomaly_config.tile_shape))
                    return parts
                return self._forward_all_orientations(self._create_test_image(image_size, image_size))
        except (RuntimeError, AssertionError, AttributeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise TwinviewError(
                f"The backbone of {self.name} does not map images of {image_size} px and "
                f"{format_count(self.spec.bands, 'channel')} to one tensor of shape (B, D): {cause}. "
                f"Change {format_parameter('image_size')} or {format_parameter('view_size')}."
            ) from error

    def apply_adapter(self, features: FloatArray) -> FloatArray:
        """Convert backbone features to embeddings, in eval mode.

        Args:
            features: Backbone features of shape (N, backbone_dim).

        Returns:
            Embeddings of shape (N, embedding_dim). Without an adapter, `features` itself.
        """
        if not self.spec.transforms_backbone_features:
            return features
        return self._apply_to_array(self.compute_embeddings, features)

    def apply_head(self, embeddings: FloatArray) -> FloatArray:
        """Apply the head in eval mode.

        Args:
            embeddings: The embeddings h, of shape (N, embedding_dim).

        Returns:
            The projections z of shape (N, D) or, for a classifier, logits of shape (N, K).
        """
        return self._apply_to_array(self.head, embeddings)

    def detect_ood(self, features: FloatArray) -> Array:
        """Flag the images that are unlike a classifier's training images.

        Args:
            features: Backbone features of shape (N, backbone_dim).

        Returns:
            A boolean mask of shape (N,). It is all False if the model has no detector.
        """
        if self.ood_detector is None:
            return np.zeros(len(features), bool)
        # A defect changes the patch summary, but does not put an image outside the classifier's domain.
        return self._apply_to_array(self.ood_detector, features[:, : self.image_feature_dim]) > 1

    def fit_ood_detector(self, features: Tensor) -> None:
        """Replace the out-of-distribution detector, and record its size in `spec`.

        Args:
            features: Backbone features of at least two in-distribution images, of shape (N, backbone_dim).
        """
        self.ood_detector = SubspaceOODDetector.from_features(self.select_image_features(features))
        self.spec = replace(self.spec, ood_subspace_dim=self.ood_detector.basis.shape[1])

    def get_output_dim(self, layer: OutputLayer) -> int:
        """Return the vector length of an output layer.

        Args:
            layer: "h" for the embeddings, or "z" for the head's outputs.

        Returns:
            The length. For a classifier's head, it is the number of classes.
        """
        if layer == "h":
            return self.embedding_dim
        if self.spec.classes:
            return len(self.spec.classes)
        architecture = self.spec.architecture
        return architecture.head_dim if architecture.head_layers else self.embedding_dim

    def init_weights_from_data(self, images: Tensor, seed: int) -> None:
        """Apply the data-dependent initialization of a new backbone, if it has one.

        Args:
            images: A sample of the training images, of shape (B, C, H, W) in [0, 1].
            seed: Seed of any random weights that the initialization draws.
        """
        self.builder.init_weights_from_data(self.backbone, self.standardize(images.to(self.device)), seed)

    def use_eval_mode(self) -> AbstractContextManager[None]:
        """Return a context manager for eval mode without autograd, which restores each layer's mode on exit."""
        return use_eval_mode(self)

    @override
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Extend `nn.Module.to` by converting convolution weights to the memory format that suits the device."""
        super().to(*args, **kwargs)
        if self.builder.memory_format == torch.channels_last:
            memory_format = self._memory_format
            for weight in self.parameters():
                if weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=memory_format).contiguous(memory_format=memory_format)
        return self

    def fuse_batch_norm(self) -> Self:
        """Return a faster shallow copy, for inference only, with batch norm fused into the backbone's convolutions."""
        if not self.builder.is_rebuildable:
            return copy.copy(self)
        image_size = self.spec.image_size
        with self.use_eval_mode(), hardware.disable_tf32_convolutions():
            backbone = fuse_conv_batch_norm(self.backbone, self._create_test_image(image_size, image_size))
        return self._copy_with_submodule("backbone", backbone)

    def clone_with_bypassed_adapter(self) -> Self:
        """Return a shallow copy of an adapted model whose h is the backbone's own. The two share cached features."""
        assert isinstance(self.adapter, Adapter)
        model = self._copy_with_submodule("adapter", self.adapter.clone_bypassed())
        model.embedding_dim = self.adapter.part_dims[0]
        model.patch_summary_dim = 0
        return model

    def clone_with_config(self, spec: ModelConfig, seed: int = 0) -> Encoder:
        """Build a model for another config, with this model's weights and provenance.

        The backbone's weights are adapted to the image size and channel count of `spec`. The head, the adapter and the
        detectors are copied if `spec` still describes them.

        Args:
            spec: The config of the new model. It must name the same backbone.
            seed: Seed of the weights that are not copied.

        Returns:
            The new model, on this model's device.

        Raises:
            TwinviewError: If the backbone's weights cannot be adapted to `spec`.
        """
        model = self.clone_with_random_weights(spec, seed)
        with torch.random.fork_rng(devices=[]):
            model.builder.transfer_weights(self.backbone, self.spec, model.backbone, spec)
        if (spec.has_adapter and self.spec.has_adapter) or (spec.projection_dim and self.spec.projection_dim):
            model.adapter = copy.deepcopy(self.adapter).eval()
            adapter_dim = self.embedding_dim - self.patch_summary_dim
            if model.embedding_dim - model.patch_summary_dim != adapter_dim:  # A bypassed adapter gives a shorter h.
                model.embedding_dim = adapter_dim
                model.patch_summary_dim = 0
                with _use_seed(seed):
                    model.head = model._build_head().to(self.device).eval()
        has_same_anomaly_config = spec.anomaly == self.spec.anomaly
        if has_same_anomaly_config:
            model.anomaly_detector = copy.deepcopy(self.anomaly_detector)
        has_same_outputs = (spec.task, spec.classes) == (self.spec.task, self.spec.classes)
        if has_same_anomaly_config and has_same_outputs and spec.architecture == self.spec.architecture:
            model.head = copy.deepcopy(self.head).eval()
        if spec.ood_subspace_dim:
            model.ood_detector = copy.deepcopy(self.ood_detector)
        model.provenance = self.provenance
        return model

    def clone_with_random_weights(self, spec: ModelConfig | None = None, seed: int = 0) -> Encoder:
        """Build an untrained model with the same backbone architecture.

        Args:
            spec: The config of the new model. Defaults to this model's.
            seed: Seed of the weights.

        Returns:
            The new model, on this model's device.
        """
        backbone = None
        if not self.builder.is_rebuildable:
            backbone = copy.deepcopy(self.backbone).cpu()
            with _use_seed(seed):
                for module in backbone.modules():
                    if callable(reset_parameters := getattr(module, "reset_parameters", None)):
                        reset_parameters()
        return Encoder(spec or self.spec, backbone, seed).to(self.device)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Give IPython one line. `print(model)` lists the layers, as it does for any module."""
        height, width = self.spec.input_shape
        outputs = f", classes={format_short_value(self.classes)}" if self.classes else ""
        printer.text(
            f"Encoder(name={self.name!r}, backbone={self.spec.architecture.encoder!r}, input={width}x{height}, "
            f"embedding_dim={self.embedding_dim}{outputs})"
        )

    @property
    def _memory_format(self) -> torch.memory_format:
        if self.device.type == "mps":
            # On MPS, the batch norm gradient of a channels-last tensor has been wrong in several releases of torch.
            return torch.contiguous_format
        return self.builder.memory_format

    def _build_adapter(self, part_dims: list[int]) -> nn.Module:
        if self.spec.projection_dim:
            return nn.Linear(self.image_feature_dim, self.spec.projection_dim)
        return Adapter(part_dims) if self.spec.has_adapter else nn.Identity()

    def _build_anomaly_detector(self) -> PatchAnomalyDetector | None:
        if self.spec.anomaly is None:
            return None
        with self.use_eval_mode():
            _, tokens = self._forward_tiles(self._create_test_image(*self.spec.anomaly.tile_shape))
        return PatchAnomalyDetector(self.spec.anomaly, tokens.shape[1:])

    def _build_head(self) -> nn.Module:
        if self.spec.classes:
            return nn.Linear(self.embedding_dim, len(self.spec.classes))
        return build_projection_head(self.embedding_dim, self.spec.architecture)

    def _forward_backbone(self, standardized_images: Tensor) -> list[Tensor]:
        if self.spec.has_adapter:
            return self.builder.extract_multilayer_features(self.backbone, standardized_images)
        return [self.backbone(standardized_images).flatten(1)]

    def _forward_tiles(self, tiles: Tensor) -> tuple[list[Tensor], Tensor]:
        parts, tokens = self.builder.extract_patch_tokens(self.backbone, tiles)
        return parts if self.spec.has_adapter else parts[:1], tokens

    def _forward_all_orientations(self, standardized_images: Tensor) -> list[Tensor]:
        """Average each part of the backbone features over `spec.orientations` rotations by 90 degrees."""
        rotated_parts = [
            self._forward_backbone(standardized_images.rot90(quarter_turns, (2, 3)))
            for quarter_turns in range(1, self.spec.orientations)
        ]
        parts = self._forward_backbone(standardized_images)
        if not rotated_parts:
            return parts
        return [torch.stack(versions).float().mean(0) for versions in zip(parts, *rotated_parts, strict=True)]

    def _create_test_image(self, height: int, width: int) -> Tensor:
        num_channels = self.spec.bands
        ramp = torch.linspace(0, TEST_IMAGE_RAMP_END, num_channels * height * width, device=self.device)
        return self.standardize(ramp.frac().view(1, num_channels, height, width))

    def _apply_to_array(self, module: Callable[[Tensor], Tensor], inputs: FloatArray) -> FloatArray:
        with self.use_eval_mode():
            return np.ascontiguousarray(module(torch.from_numpy(inputs).to(self.device)).cpu().numpy())

    def _copy_with_submodule(self, name: str, module: nn.Module) -> Self:
        """Return a copy that shares every submodule but `name`. `copy.copy` alone would share the submodule dict."""
        model = copy.copy(self)
        model._modules = self._modules | {name: module}
        return model


@contextmanager
def _use_seed(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
