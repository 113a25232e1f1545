"""torch.nn.Linear on our GEMM, and the rule for when that is worth calling."""

from torch import Tensor, nn

from megawatt.ops.matmul.formats.op import plain_linear
from megawatt.ops.matmul.op import linear
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.launch_modes import launches_are_free

MIN_TOKENS = 256
_MIN_FLOPS = 1 << 34  # below which an aligned layer goes to cuBLAS in any case


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return project(input, self.weight, self.bias)


def is_worth_calling(op: str, x: Tensor, precision: str | None, min_tokens: int = 0) -> bool:
    """Returns whether our op should run in place of PyTorch's.

    With few tokens a GEMM waits for its weights and for the host, and PyTorch's call is the cheapest.
    """
    if precision is not None or forced_backend(op) is not None:
        return True
    is_large = x.is_cuda and (x.shape[:-1].numel() >= max(min_tokens, MIN_TOKENS) or launches_are_free())
    return is_large and why_no_kernel(x) is None


def project(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str | None = None) -> Tensor:
    out, width = weight.shape
    min_tokens = 0 if out % 8 or width % 8 or not out * width else _MIN_FLOPS // (2 * out * width)
    if not x.is_nested and is_worth_calling("linear", x, precision, min_tokens):
        return linear(x, weight, bias, precision=precision)
    return plain_linear(x, weight, bias)
