"""A torch function mode that speeds up the linear layers of CPU inference."""

from typing import Any, override

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from twinview.ops.linalg import matmul_transposed


class OneDNNLinearMode(TorchFunctionMode):
    """Routes `F.linear`, which is most of a transformer's time, through `matmul_transposed`. It has no gradient."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs:
            return func(*args, **(kwargs or {}))
        inputs, weight = args[:2]
        bias = args[2] if len(args) > 2 else None
        outputs = matmul_transposed(inputs.reshape(-1, inputs.shape[-1]), weight).view(*inputs.shape[:-1], len(weight))
        return outputs if bias is None else outputs.add_(bias)
