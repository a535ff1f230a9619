"""Construction of optimizers from their configuration."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from twinview.config.schema import OptimizerConfig
from twinview.optim.lars import LARS
from twinview.optim.muon import Muon

# Muon cannot update biases and normalization gains, so AdamW trains them at this fraction of the learning rate.
MUON_VECTOR_LR_FRACTION = 0.1
ADAM_DEFAULT_BETAS = (0.9, 0.999)  # The defaults of torch.optim.AdamW.


class LearningRate:
    """A learning rate held in device tensors, so that a captured CUDA graph sees it change.

    Args:
        device: The device of the parameters.

    Attributes:
        primary: Scalar tensor with the scheduled value.
        muon_vectors: Scalar tensor with the value for the AdamW optimizer that accompanies Muon.
    """

    def __init__(self, device: torch.device) -> None:
        self._fractions = torch.tensor([1, MUON_VECTOR_LR_FRACTION], device=device)
        self._values = torch.zeros(2, device=device)
        self.primary = self._values[0]
        self.muon_vectors = self._values[1]

    def set_value(self, value: float) -> None:
        """Write `value` in place, without synchronizing the host with the device.

        Args:
            value: The scheduled learning rate of the next step.
        """
        torch.mul(self._fractions, value, out=self._values)


def build_optimizers(
    parameters: Iterable[Tensor], config: OptimizerConfig, learning_rate: LearningRate, muon_dtype: torch.dtype
) -> list[Optimizer]:
    """Build the optimizers that together update every trainable parameter.

    Args:
        parameters: Those that do not require gradients are ignored.
        config: Gives the algorithm, momentum and weight decay.
        learning_rate: The optimizers read it at every step.
        muon_dtype: The dtype in which Muon orthogonalizes its updates.

    Returns:
        One optimizer, or Muon followed by an AdamW optimizer for the parameters with fewer than two dimensions.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    matrices = [parameter for parameter in trainable if parameter.ndim > 1]
    vectors = [parameter for parameter in trainable if parameter.ndim <= 1]
    lr = learning_rate.primary
    _, beta2 = ADAM_DEFAULT_BETAS
    match config.optimizer:
        case "lars":
            groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0, "use_trust_ratio": False}]
            return [LARS(groups, lr, config.momentum, config.weight_decay)]
        case "sgd":
            use_nesterov = config.nesterov and config.momentum > 0
            sgd = torch.optim.SGD(
                trainable, lr, config.momentum, weight_decay=config.weight_decay, nesterov=use_nesterov, fused=True
            )
            return [sgd]
        case "adamw":
            return [_build_adamw(trainable, lr, (config.momentum, beta2), config.weight_decay)]
        case "muon":
            muon = Muon(matrices, lr, config.momentum, muon_dtype)
            if not vectors:
                return [muon]
            return [muon, _build_adamw(vectors, learning_rate.muon_vectors, ADAM_DEFAULT_BETAS, weight_decay=0)]


def _build_adamw(parameters: list[Tensor], lr: Tensor, betas: tuple[float, float], weight_decay: float) -> Optimizer:
    return torch.optim.AdamW(parameters, lr, betas, weight_decay=weight_decay, fused=True, capturable=lr.is_cuda)
