"""torch.nn.RMSNorm and torch.nn.LayerNorm on our kernels."""

import torch
from torch import Tensor, nn

from megawatt import ops


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        return ops.rms_norm(_as_one_dimension(x, self.normalized_shape), _flat(self.weight), eps=eps).view(x.shape)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        rows = _as_one_dimension(input, self.normalized_shape)
        return ops.layer_norm(rows, _flat(self.weight), _flat(self.bias), eps=self.eps).view(input.shape)


def _as_one_dimension(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"the input must have shape [..., {', '.join(map(str, shape))}], got {list(x.shape)}")
    return x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
