"""The causal convolution in plain PyTorch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.precision import cast_for_matmul, upcast


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
    starts: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    x, history = cast_for_matmul(x), weight.shape[1] - 1
    if initial_state is None:
        initial_state = x.new_zeros(len(x) if cu_seqlens is None else len(cu_seqlens) - 1, len(weight), history)
    before = initial_state[..., -history:].mT
    if cu_seqlens is None:
        y, state = _convolve(x, weight, bias, activation, before, starts)
    else:
        offsets = cu_seqlens.tolist()
        # The empty slices keep a call without sequences differentiable.
        parts = [_convolve(x[:, :0], weight, bias, activation, x.new_zeros(1, history, len(weight)), None)[0]]
        states = [before[:0].mT]
        for index, (begin, end) in enumerate(itertools.pairwise(offsets)):
            marks = None if starts is None else starts[:, begin:end]
            y, state = _convolve(x[:, begin:end], weight, bias, activation, before[index : index + 1], marks)
            parts.append(y)
            states.append(state)
        y, state = F.pad(torch.cat(parts, 1), (0, 0, offsets[0], x.shape[1] - offsets[-1])), torch.cat(states)
    return (y.to(x.dtype), state.to(x.dtype).contiguous()) if return_state else y.to(x.dtype)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, before: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns y and the final state in at least fp32. `before` [B, W - 1, D] holds the inputs that precede x."""
    tokens, history = x.shape[1], before.shape[1]
    inputs, weight = torch.cat((upcast(before), upcast(x)), 1), upcast(weight)
    windows, state = [inputs[:, tap : tap + tokens] for tap in range(history + 1)], inputs[:, tokens:]
    if starts is not None:
        document = F.pad(starts.cumsum(1), (history, 0))[..., None]
        windows = [
            w.where(document[:, tap : tap + tokens] == document[:, history:], 0) for tap, w in enumerate(windows)
        ]
        state = state.where(document[:, tokens:] == document[:, -1:], 0)
    y = windows[0] * weight[:, 0] if bias is None else windows[0] * weight[:, 0] + bias
    for tap in range(1, history + 1):
        y = y + windows[tap] * weight[:, tap]
    return F.silu(y) if activation else y, state.mT


def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    x = cast_for_matmul(x)
    y, _ = _convolve(x[:, None], weight, bias, activation, state[..., 1 - weight.shape[1] :].mT, None)
    state.copy_(torch.cat((state[..., 1:], x[..., None].to(state.dtype)), -1))
    return y[:, 0].to(x.dtype)
