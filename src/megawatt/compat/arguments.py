"""The validation and translation of the arguments that flash-attn's functions share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.validate import INDEX_DTYPES, check_number, check_tensor

WindowSize = tuple[int | Tensor, int | Tensor] | Tensor


def shared_options(
    softmax_scale: float | None, causal: bool, window_size: WindowSize, softcap: float | None
) -> dict[str, Any]:
    window_size = _on_host(window_size)
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), with -1 for no limit, got {window_size!r}")
    return {
        "scale": None if softmax_scale is None else check_number("softmax_scale", softmax_scale),
        "causal": causal,
        "window": [max(side, -1) if isinstance(side, int) else side for side in map(_on_host, window_size)],
        "softcap": softcap if softcap is not None and check_number("softcap", softcap) > 0 else None,
    }


def _on_host(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def check_axes(name: str, x: Tensor, axes: Sequence[str | int]) -> None:
    """Checks a tensor's shape. `axes` has an int for each fixed size, and a name for each free one."""
    check_tensor(name, x)
    fixed = [(at, size) for at, size in enumerate(axes) if not isinstance(size, str)]
    if x.ndim != len(axes) or any(x.shape[at] != size for at, size in fixed):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, axes))}], got {list(x.shape)}")


def check_table(table: Tensor, beside: Tensor, batch: int) -> None:
    check_tensor("block_table", table, same_device_as=beside, dtypes=INDEX_DTYPES)
    if table.ndim != 2 or len(table) != batch:
        raise ValueError(f"block_table must have shape [{batch}, pages of a sequence], got {list(table.shape)}")


def check_rotary_tables(cos: Tensor, sin: Tensor, x: Tensor, prefix: str = "") -> None:
    """Checks the tables that rotate the last axis of `x`. Errors put `prefix` before their names."""
    check_tensor(f"{prefix}cos", cos, same_device_as=x)
    if cos.ndim != 2 or not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(f"{prefix}cos must have shape [positions, 1 to {x.shape[-1] // 2}], got {list(cos.shape)}")
    check_tensor(f"{prefix}sin", sin, same_device_as=x, shape=cos.shape)


def check_slopes(slopes: Tensor, q: Tensor, batch: int) -> Tensor:
    """Returns the ALiBi slopes as [B or 1, H], for a `q` whose heads are its second to last dimension."""
    check_tensor("alibi_slopes", slopes, same_device_as=q)
    heads = q.shape[-2]
    if slopes.shape not in ((heads,), (batch, heads)):
        raise ValueError(f"alibi_slopes must have shape [{heads}] or [{batch}, {heads}], got {list(slopes.shape)}")
    return slopes if slopes.ndim == 2 else slopes[None]


def sequence_of_each(tokens: int, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's index and its sequence's index. A padding token gets the nearest sequence."""
    index = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    return index, torch.searchsorted(offsets[1:-1].contiguous(), index, right=True)
