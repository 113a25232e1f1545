"""Attention, whichever processor called it: its projections, its rotation and its core."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.compat.sdpa import scaled_dot_product_attention
from megawatt.engines.fusion.program import Step
from megawatt.engines.fusion.rules.layers import layer_of
from megawatt.engines.fusion.sheet import Chain, Sheet, is_float
from megawatt.nn.sdpa import why_sdpa_is_better
from megawatt.ops.matmul.op import projections
from megawatt.ops.rope.op import rope

_CASTS = ("float", "to", "type_as")


def core(sheet: Sheet, step: Step) -> None:
    if step.out.ndim == 4 and all(x.shape[:2] == step.out.shape[:2] for x in step.reads[:3]):
        sheet.fuse([step], _run_core, step.args, step.kwargs, outputs=[step.out])


def shared_input(sheet: Sheet, step: Step) -> None:
    if (layer := layer_of(step)) is None:
        return
    found = {user: layer_of(user) for user in sheet.users[layer[0]] if user.name == "linear"}
    group = {user: each for user, each in found.items() if each is not None and each[0] is layer[0]}
    # Every block projects the same prompt. Those of one block come one after another.
    steps = [user for user in group if 0 <= sheet.places[user] - sheet.places[step] < 8][:3]
    if len(steps) > 1:
        _, weights, biases = zip(*(group[user] for user in steps), strict=True)
        sheet.fuse(steps, projections, layer[0], weights, biases, sheet.precision, outputs=[user.out for user in steps])


def rotation(sheet: Sheet, step: Step) -> None:
    """x * cos + turned * sin for x [B, S, H, D], where each pair (a, b) of neighbours is turned into (-b, a)."""
    pair, axis = step.bound(tensors=None, dim=0)
    negation, split = sheet.maker(pair[0], "neg"), sheet.maker(pair[-1], "unbind")
    if negation is None or split is None or (len(pair), axis, split.args[1:]) != (2, -1, (-1,)):
        return
    paired = sheet.maker(split.args[0], "reshape")
    if (
        paired is None
        or list(split.outputs) != [pair[1], negation.args[0]]
        or not sheet.maker(negation.args[0], "unbind")
    ):
        return
    x, chain = paired.args[0], Chain(sheet, step)
    if x.ndim != 4 or paired.out.shape[:-2] != x.shape[:-1] or (flat := sheet.user(step.out, "flatten")) is None:
        return
    chain.steps += [negation, split, paired]
    chain.take(flat)
    if (cast := sheet.user(chain.end, "float")) is not None:
        chain.take(cast)

    def is_table(other: Any) -> bool:
        return is_float(other, x) and other.ndim == 4 and other.shape[1:] == (x.shape[1], 1, x.shape[3])

    sin: Any = chain.operand("mul", is_table) if flat.out.shape == x.shape else None
    straight = sheet.maker(sin and chain.operand("add", chain.is_twin), "mul")
    if straight is None or len(straight.args) != 2 or not is_table(cos := straight.args[1]) or cos.shape != sin.shape:
        return
    widening = sheet.maker(straight.args[0], "float")
    if (cast := sheet.user(chain.end, *_CASTS)) is not None and cast.out.device == x.device:
        chain.take(cast)
    if (widening or straight).args[0] is x and chain.end.dtype == x.dtype:
        sheet.fuse([*chain.steps, straight, *filter(None, [widening])], _run_rotation, x, cos, sin, outputs=[chain.end])


def _run_core(args: Any, kwargs: Any) -> Tensor:
    q = args[0] if args else kwargs["query"]
    ours = why_sdpa_is_better(q, q.shape[-1]) is None
    out: Tensor = (scaled_dot_product_attention if ours else F.scaled_dot_product_attention)(*args, **kwargs)
    return out


def _run_rotation(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = torch.transpose(x, 1, 2)
    return rope(heads, heads[:, :0].detach(), cos[:, :, 0], sin[:, :, 0], interleaved=True)[0].transpose(1, 2)
