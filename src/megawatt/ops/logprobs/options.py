"""The scalar options that the ops pass to their launchers."""

from typing import NamedTuple

import torch

IGNORE_INDEX = -100


class LogprobOptions(NamedTuple):
    matmul_dtype: torch.dtype
    logit_scale: float  # over the temperature, as the softcap is
    softcap: float | None
    # The results that are wanted besides the log-probability.
    entropy: bool = False
    log_sum_squares: bool = False
    mean_logit: bool = False
    is_top1: bool = False
    early_dx: bool = True  # the forward forms the gradient of x while it holds the logits
    engine: str = "triton"


class DivergenceOptions(NamedTuple):
    beta: float  # the teacher's share of the mixture; 0 is KL(teacher || student), and 1 is KL(student || teacher)
    matmul_dtype: torch.dtype
    logit_scale: float
    softcap: float | None
    teacher_dtype: torch.dtype
    teacher_scale: float
    teacher_softcap: float | None
    early_dx: bool = False
    engine: str = "triton"


def tempered(logit_scale: float, softcap: float | None, temperature: float) -> tuple[float, float | None]:
    """Returns the scale and the softcap that alone do what these do when a division by `temperature` follows."""
    return logit_scale / temperature, None if softcap is None else softcap / temperature
