"""FP8 attention for Hopper, in CUDA C++."""

from typing import Any

from torch import Tensor

from megawatt.ops.attention.fp8.kernel.launcher import quantize_and_attend
from megawatt.ops.attention.fp8.sm90.attention import attend
from megawatt.ops.attention.fp8.sm90.quantize import quantize


def hopper_fp8_attention_forward(*arguments: Any) -> tuple[Tensor]:
    return quantize_and_attend(quantize, attend, *arguments)
