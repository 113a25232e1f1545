"""The scalar options that the loss ops pass to their launchers."""

from typing import NamedTuple

import torch


class LossOptions(NamedTuple):
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    z_loss: float
    logit_scale: float = 1.0
    # The rest is for linear_cross_entropy alone.
    matmul_dtype: torch.dtype = torch.float32
    engine: str = "triton"
    per_token: bool = False
    # The gradients that the forward computes while it holds the logits.
    early_dx: bool = False
    early_dweight: bool = False
    early_dbias: bool = False
