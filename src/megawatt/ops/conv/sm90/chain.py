"""The launcher of chain.cu, which runs a network of fp32 conv1d layers as one kernel."""

import functools
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.conv.sm90.chain_plan import CONSUMER_THREADS, ChainPlan, ConvChain, plan_for
from megawatt.runtime.cuda import CudaKernel, config_lines
from megawatt.runtime.device import device_info
from megawatt.runtime.replay.cache import planned
from megawatt.runtime.targets import DeviceInfo

LAYER_TENSORS = 9  # the filters, the fields of `GroupNormTerms`, post_scale and post_add
_INPUT, _LAYER = "P6i", "2P" + "P2i" * (LAYER_TENSORS - 1) + "18ifi"  # in chain_params.cuh


@planned
def run_chain(*arguments: Any) -> list[Tensor]:
    """Takes the inputs, each layer's tensors and the `ConvChain`. Returns the results of the layers that are outputs.

    A layer's operands are [C] or [N, C].
    """
    *tensors, chain = arguments
    like, gpu = tensors[0], device_info(tensors[0])
    plan = plan_for(chain, gpu)
    assert plan is not None

    def buffer(activation: int | None) -> tuple[int, int]:
        return (0, 0) if activation is None else (plan.offsets[activation], chain.shapes[activation][0])

    fields, outputs, kinds, sums_floats = list[Any](), [], _kinds(chain, plan), 0
    for at, x in enumerate(tensors[: chain.inputs]):
        fields += [x, *x.stride(), x.shape[2], *buffer(at)]
    for at, layer in enumerate(chain.layers):
        filters, *operands = tensors[chain.inputs + at * LAYER_TENSORS :][:LAYER_TENSORS]
        channels, length = chain.shapes[own := chain.inputs + at]
        y = like.new_empty((chain.samples, channels, length)) if layer.is_output else None
        outputs += [] if y is None else [y]
        fields += [filters.contiguous(), y]
        fields += [field for x in operands for field in (x, *(0, 0, *(() if x is None else x.stride()))[-2:])]
        fields += [field for each in (*(*layer.sources, None)[:2], layer.residual, own) for field in buffer(each)]
        fields += [
            sums_floats,
            channels,
            kinds.index(kinds[at]),
            plan.rows[at],
            layer.taps,
            layer.is_transposed,
            length,
        ]
        fields += [plan.group_channels[at], layer.groups > 0, layer.activates, layer.eps, 0]
        sums_floats += chain.floats(own)
    sums = like.new_full((sums_floats,), -1, dtype=torch.int32)
    layout = struct.Struct(f"P{_INPUT * chain.inputs}{_LAYER * len(chain.layers)}{len(plan.order)}h0P")
    kernel_for(chain, gpu).run(plan.blocks, layout, [sums, *fields, *plan.order])
    return outputs


def _kinds(chain: ConvChain, plan: ChainPlan) -> list[tuple[int, ...]]:
    """Returns each layer's template arguments of `accumulate`."""
    return [
        (rows, chain.shapes[layer.sources[0]][1], length, layer.taps, layer.stride, layer.padding, layer.is_transposed)
        for rows, layer, (_, length) in zip(plan.rows, chain.layers, chain.shapes[chain.inputs :], strict=True)
    ]


@functools.lru_cache(64)
def kernel_for(chain: ConvChain, gpu: DeviceInfo) -> CudaKernel:
    plan = plan_for(chain, gpu)
    assert plan is not None
    kinds = _kinds(chain, plan)
    cases = [
        f"    case {kinds.index(kind)}: return accumulate<{', '.join(str(int(n)) for n in kind)}>(acc, slot, x, pitch);"
        for kind in dict.fromkeys(kinds)
    ]
    signature = "DEVICE void accumulate_as(int kind, float (&acc)[32], const float* slot, const float* x, int pitch) {"
    headers = {
        "settings.cuh": "\n".join(config_lines(plan.constants, chain.activation, torch.float32)),
        "kinds.cuh": "\n".join([signature, "  switch (kind) {", *cases, "  }", "}"]),
    }
    source, threads = Path(__file__).with_name("chain.cu"), CONSUMER_THREADS + 32
    return CudaKernel(source, "conv1d_chain_kernel", headers, "sm_90a", threads, gpu.shared_bytes, cooperative=True)
