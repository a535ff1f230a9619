"""The projection head, which maps the embeddings h to the vectors z that the contrastive loss compares."""

from itertools import pairwise

from torch import Tensor, nn

from twinview.config.schema import ArchitectureConfig

# The SimCLR authors' initialization of the linear layers.
WEIGHT_INIT_STD = 0.01


def build_projection_head(input_dim: int, config: ArchitectureConfig) -> nn.Sequential:
    """Build an MLP projection head.

    With `config.head_bn` it is the SimCLR authors' head: the linear layers have no bias and normally distributed
    weights, and the last batch norm has no shift.

    Args:
        input_dim: Length of h.
        config: Supplies the depth, the widths, and whether to use batch norm.

    Returns:
        The head. With `config.head_layers == 0` it is empty, and so the identity.
    """
    if config.head_layers == 0:
        return nn.Sequential()
    hidden_dims = [config.head_width or input_dim] * (config.head_layers - 1)
    layers: list[nn.Module] = []
    for index, (in_features, out_features) in enumerate(pairwise([input_dim, *hidden_dims, config.head_dim])):
        is_last = index == config.head_layers - 1
        linear = nn.Linear(in_features, out_features, bias=not config.head_bn)
        layers.append(linear)
        if config.head_bn:
            nn.init.normal_(linear.weight, std=WEIGHT_INIT_STD)
            layers.append(ScaleOnlyBatchNorm(out_features) if is_last else nn.BatchNorm1d(out_features))
        if not is_last:
            layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class ScaleOnlyBatchNorm(nn.BatchNorm1d):
    """Batch norm with a learned scale and no shift.

    Args:
        num_features: Length of the input vectors.
    """

    bias: Tensor  # type: ignore[assignment]

    def __init__(self, num_features: int) -> None:
        super().__init__(num_features)
        zero_bias = self.bias.detach()
        del self.bias
        self.register_buffer("bias", zero_bias, persistent=False)  # cuDNN requires both a weight and a bias.
