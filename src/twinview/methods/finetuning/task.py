"""The description of one supervised training run."""

from dataclasses import dataclass, field

from twinview.config.layers import ConfigLayer
from twinview.config.presets import AUTO_PRESET
from twinview.config.types import TaskName
from twinview.config.user_config import UserConfig
from twinview.models.encoder import Encoder
from twinview.probes.recall_threshold import RecallTarget


@dataclass(frozen=True)
class FinetuningTask:
    """Everything but the images that determines a supervised run.

    Attributes:
        user_config: The user's preset, policy and overrides.
        source: The model whose weights, or only whose architecture, the run starts from.
        name: Whether a label is a class, a set of tags or a value.
        from_scratch: Whether to start from random weights.
        label_budget: The `labels` argument, such as "10" or "1%", or None to use all training labels.
        recall_target: The class and the recall for which to store a decision threshold, if any.
        classes: The classes of the head. They are known once the training images have been selected.
        unlabeled_fingerprint: The fingerprint of the unlabeled images that the run uses, if any.
        default_layer: Values that override the preset, but that the user did not set and that are therefore not saved
            as part of the request.
    """

    user_config: UserConfig
    source: Encoder
    name: TaskName = "single-label"
    from_scratch: bool = False
    label_budget: str | None = None
    recall_target: RecallTarget | None = None
    classes: list[str] = field(default_factory=list)
    unlabeled_fingerprint: str | None = None
    default_layer: ConfigLayer = field(default_factory=ConfigLayer)

    @property
    def starts_from_probe(self) -> bool:
        """Whether the head is initialized from a calibrated probe. The papers' protocols and `scratch` use none."""
        return self.user_config.preset == AUTO_PRESET and not self.from_scratch

    @property
    def seed(self) -> int:
        """The seed of the data splits."""
        return self.user_config.overrides.get("seed", 0)
