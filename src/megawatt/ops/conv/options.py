"""The scalar options of the convolutions' kernels."""

from typing import NamedTuple

import torch

from megawatt.ops.group_norm.op import GroupNormOptions


class Conv1dOptions(NamedTuple):
    groups: int  # 0 for no norm
    eps: float
    activation: str
    dtype: torch.dtype
    stride: int
    padding: int
    length: int  # of the output
    transposed: bool
    training: bool
    on_hopper: bool

    def norm_options(self) -> GroupNormOptions:
        return GroupNormOptions(self.groups, self.eps, self.activation, self.dtype)


class Conv2dEpilogueOptions(NamedTuple):
    scale: float = 1.0
    upsample: bool = False
