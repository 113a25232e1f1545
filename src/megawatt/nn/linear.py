"""torch.nn.Linear on our product, and when that is worth its call."""

import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.ops.matmul.op import linear
from megawatt.runtime.backends import forced_backend, why_no_kernel
from megawatt.runtime.graphs import launches_are_free

_FEWEST_TOKENS = 256


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return project(input, self.weight, self.bias)


def is_worth_calling(op: str, x: Tensor, precision: str | None) -> bool:
    """With few tokens a product waits for its weights and for the host, and PyTorch's call is the cheapest."""
    if precision is not None or forced_backend(op) is not None:
        return True
    return x.is_cuda and (x.shape[:-1].numel() >= _FEWEST_TOKENS or launches_are_free()) and why_no_kernel(x) is None


def project(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str | None = None) -> Tensor:
    if is_worth_calling("linear", x, precision) and not x.is_nested:
        return linear(x, weight, bias, precision=precision)
    return F.linear(x, weight, bias)
