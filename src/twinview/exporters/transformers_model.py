"""The classes behind `transformers.AutoModel`. `bundling` copies them, and all that they use, into an export."""

from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput

from twinview.exporters.outputs import compute_outputs
from twinview.models.anomaly_detector import PatchAnomalyDetector
from twinview.models.backbones.base import CustomBackboneBuilder
from twinview.models.backbones.timm_backbone import TimmBuilder
from twinview.models.config import AnomalyConfig, DecisionThreshold, ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.ood_detector import SubspaceOODDetector
from twinview.models.value_mapping import ValueMapping

NESTED_SPEC_TYPES = {"anomaly": AnomalyConfig, "decision_threshold": DecisionThreshold, "value_mapping": ValueMapping}


class TwinviewConfig(PreTrainedConfig):
    """The content of config.json.

    Attributes:
        spec: The fields of the model's `ModelConfig`.
        timm_architecture: The backbone's name for `timm.create_model`.
        timm_arguments: The other arguments of that function.
        has_intermediate_features: Whether the adapter and the anomaly detector use timm's `forward_intermediates`.
        part_dims: The length of each part of the image features.
        embedding_dim: The length of an embedding.
        patch_summary_dim: The number of its columns that come from the anomaly detector.
        token_shape: The shape (L, D, rows, columns) of one tile's patch tokens, if there is an anomaly detector.
        anomaly_threshold: The anomaly score above which `is_anomalous` is true.
    """

    model_type = "twinview"

    spec: dict[str, Any] | None = None
    timm_architecture: str = ""
    timm_arguments: dict[str, Any] | None = None
    has_intermediate_features: bool = True
    part_dims: list[int] | None = None
    embedding_dim: int = 0
    patch_summary_dim: int = 0
    token_shape: list[int] | None = None
    anomaly_threshold: float | None = None


@dataclass
class TwinviewOutput(ModelOutput):
    """The outputs for B images. Those that a model does not have are None.

    Attributes:
        pooler_output: The embeddings, of shape (B, D).
        logits: Shape (B, K), for K classes or tags.
        probabilities: Shape (B, K).
        class_index: The predicted class, under any decision threshold, of shape (B,).
        has_tag: The predicted tags, as a mask of shape (B, K).
        head_output: The output of a regression head, of shape (B, 1).
        value: The predicted value, of shape (B,).
        lower: The lower bound of its 90% interval.
        upper: The upper bound.
        unfamiliar: Whether an image is out-of-distribution, of shape (B,).
        anomaly_score: Shape (B,). Higher is worse.
        anomaly_map: The score of each patch, of shape (B, h, w).
        is_anomalous: Whether the score exceeds the threshold, of shape (B,).
    """

    pooler_output: Tensor | None = None
    logits: Tensor | None = None
    probabilities: Tensor | None = None
    class_index: Tensor | None = None
    has_tag: Tensor | None = None
    head_output: Tensor | None = None
    value: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None
    unfamiliar: Tensor | None = None
    anomaly_score: Tensor | None = None
    anomaly_map: Tensor | None = None
    is_anomalous: Tensor | None = None


class ExportedEncoder(Encoder):
    """An encoder whose shapes come from a config. `Encoder` measures them, which fails on transformers' meta device.

    Args:
        config: The architecture.
    """

    def __init__(self, config: Any) -> None:
        nn.Module.__init__(self)
        nested_fields = {
            name: field_type(**config.spec[name]) for name, field_type in NESTED_SPEC_TYPES.items() if config.spec[name]
        }
        spec = ModelConfig(**config.spec | nested_fields)
        self.spec = spec
        builder_type = TimmBuilder if config.has_intermediate_features else CustomBackboneBuilder
        self.builder = builder_type(config.timm_architecture)
        self.register_buffer("mean", torch.zeros(spec.bands, 1, 1))
        self.register_buffer("std", torch.ones(spec.bands, 1, 1))
        # timm modifies nested arguments in place, and `to_dict` returns a deep copy.
        self.backbone = timm.create_model(config.timm_architecture, **config.to_dict()["timm_arguments"])
        self.image_feature_dim = sum(config.part_dims)
        self.adapter = self._build_adapter(config.part_dims)
        self.anomaly_detector = PatchAnomalyDetector(spec.anomaly, config.token_shape) if spec.anomaly else None
        self.patch_summary_dim = config.patch_summary_dim
        self.head = nn.Linear(config.embedding_dim, len(spec.classes)) if spec.classes else nn.Identity()
        self.ood_detector = None
        if spec.ood_subspace_dim:
            self.ood_detector = SubspaceOODDetector(spec.ood_subspace_dim, self.image_feature_dim)


class TwinviewModel(PreTrainedModel):
    """A timm backbone, followed by any adapter, anomaly detector and supervised head.

    Args:
        config: The architecture.
    """

    config_class = TwinviewConfig
    main_input_name = "pixel_values"

    def __init__(self, config: TwinviewConfig) -> None:
        super().__init__(config)
        self.encoder = ExportedEncoder(config)
        # transformers leaves a buffer uninitialized unless the weights file has it, so all are made persistent.
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, pixel_values: Tensor) -> TwinviewOutput:
        """Compute every output in one pass of the backbone.

        Args:
            pixel_values: Images of shape (B, C, H, W) in [0, 1], as the image processor returns them.

        Returns:
            The outputs.
        """
        outputs = compute_outputs(self.encoder, pixel_values.to(self.encoder.mean), self.config.anomaly_threshold)
        return TwinviewOutput(pooler_output=outputs.pop("embeddings"), **outputs)
