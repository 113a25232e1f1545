"""The rule that joins the fused conv1d layers of a small network, such as Diffusion Policy's, into one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.graph.rewriter import Rewriter
from megawatt.graph.rules.columns import CATS
from megawatt.graph.rules.convolutions import CONV1D, is_per_channel
from megawatt.ops.conv.op import Convolution
from megawatt.ops.conv.sm90.chain import run_chain
from megawatt.ops.conv.sm90.chain_plan import MAX_LAYERS, ChainLayer, ConvChain, plan_for
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import device_info
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.ir import Value, values_in

_MIN_LAYERS = 3


def conv1d_chain(rewriter: Rewriter, first: Value) -> None:
    """Joins a layer with the later ones that need nothing else that is computed from them."""
    probe = torch.empty(0, device=first.device)
    if not _fits(first) or why_no_hopper(probe) or forced_backend("conv_group_norm") not in (None, "sm90"):
        return
    members, later = {first: None}, set[Value]()
    for node in (node for node in rewriter.graph.nodes if node > first):
        fits = _fits(node) and len(members) < MAX_LAYERS and node.shape[0] == first.shape[0]
        fits = fits and later.isdisjoint(_reads(node)) and members.keys().isdisjoint(_tensors(node))
        if fits and len(_activations([*members, node])) < 2:
            members[node] = None
        elif any(each in members or each in later for each in node.reads):
            later.add(node)
    # A concatenation that only members convolve is never built.
    cats = {conv.x for conv in map(_conv_of, members) if _sources(conv) != [conv.x]}
    inner = {*members, *(x for x in cats if all(each in members and x not in _reads(each) for each in x.readers))}
    outputs = [node for node in members if not inner.issuperset(node.readers)]
    chain, inputs, tensors = _described(list(members), outputs)
    if len(members) >= _MIN_LAYERS and plan_for(chain, device_info(probe)) is not None:
        rewriter.fuse(outputs, _run, chain, inputs, tensors)


def _conv_of(node: Value) -> Any:
    """Returns the node's `Convolution`, which holds values in the place of tensors."""
    return node.args[0]


def _fits(node: Value) -> bool:
    if node.kind != CONV1D or node.requires_grad or node.shape != node.args[1]:
        return False
    conv = _conv_of(node)
    is_fp32 = all(x.dtype == torch.float32 and x.shape.numel() for x in (node, *values_in(conv)))
    post_scale, post_add = conv.after
    has_plain_terms = all(
        x is None or is_per_channel(x, node) for x in (post_scale, None if _residual(node) else post_add)
    )
    return is_fp32 and has_plain_terms and conv.stride[0] > 0


def _activations(nodes: Sequence[Value]) -> set[str]:
    return {conv.norm.activation for conv in map(_conv_of, nodes) if conv.norm} - {"identity"}


def _sources(conv: Any) -> list[Value]:
    """Returns the input, or the two tensors whose channels it concatenates."""
    if conv.x.kind in CATS and set(conv.x.kwargs) <= {"dim"} and conv.x.args:
        parts, dim = conv.x.bind_arguments(tensors=None, dim=0)
        if (
            dim in (1, -2)
            and len(parts) == 2
            and all(x.ndim == 3 and x.dtype == conv.x.dtype and x.shape[1] for x in parts)
        ):
            return list(parts)
    return [conv.x]


def _residual(node: Value) -> Value | None:
    post_add: Value | None = _conv_of(node).after[1]
    return post_add if post_add is not None and post_add.shape == node.shape else None


def _tensors(node: Value) -> list[Value | None]:
    conv = _conv_of(node)
    return [conv.weight, *conv.terms, conv.after[0], None if _residual(node) else conv.after[1]]


def _reads(node: Value) -> list[Value]:
    return values_in((_sources(_conv_of(node)), _residual(node), _tensors(node)))


def _described(members: list[Value], outputs: list[Value]) -> tuple[ConvChain, list[Value], list[list[Value | None]]]:
    read = values_in([(_sources(_conv_of(node)), _residual(node)) for node in members])
    inputs = [x for x in dict.fromkeys(read) if x not in members]
    numbers: dict[Value | None, int] = {x: at for at, x in enumerate((*inputs, *members))}
    layers = []
    for node in members:
        conv: Convolution = _conv_of(node)
        groups, eps, activation, _ = conv.norm or (0, 0.0, "identity", None)
        layers.append(ChainLayer(
            tuple(numbers[x] for x in _sources(conv)), numbers.get(_residual(node)), conv.weight.shape[2],
            conv.stride[0], conv.padding[0], conv.transposed, groups, eps, activation != "identity", node in outputs,
        ))  # fmt: skip
    shapes = tuple((x.shape[1], x.shape[2]) for x in (*inputs, *members))
    chain = ConvChain(members[0].shape[0], shapes, tuple(layers), next(iter(_activations(members)), "identity"))
    return chain, inputs, list(map(_tensors, members))


def _run(chain: ConvChain, inputs: Sequence[Tensor], layers: Sequence[Sequence[Any]]) -> Any:
    tensors = list[Tensor | None](inputs)
    for (filters, *operands), (channels, _) in zip(layers, chain.shapes[chain.inputs :], strict=True):
        tensors += [
            filters,
            *(x if x is None or x.ndim == 1 else x.flatten(1).expand(chain.samples, channels) for x in operands),
        ]
    BackendLog.note({("conv_group_norm", "sm90")})
    outputs = run_chain(*tensors, chain)
    return outputs[0] if len(outputs) == 1 else outputs
