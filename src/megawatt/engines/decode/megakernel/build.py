"""Builds step.cu for a network and a shape of step, and divides a block's shared memory."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megawatt.engines.decode.cache import PAGE_TOKENS
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.megakernel.lowering import CONSUMER_WARPS, Lowering, StepShape, require
from megawatt.engines.decode.megakernel.network import Network
from megawatt.engines.decode.megakernel.passes import in_int8, with_low_rank_stages
from megawatt.engines.decode.megakernel.stages import GemvStage
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.cuda import CudaKernel, config_lines
from megawatt.runtime.nvrtc import nvrtc_arch
from megawatt.runtime.targets import DeviceInfo

MAX_COLUMNS = 16
_MIN_SLOTS, _MAX_SLOTS = 4, 13  # `_storage_bytes` leaves room for the barriers of so many
_SIZES = {"scratch_bytes": 16, "max_experts": 1, "max_top_k": 1, "whole_width": 0, "input_padding": 4, "head_bytes": 0}


class _Layout(NamedTuple):
    """A division of a block's shared memory. The ring gets what is left."""

    row_bytes: int  # of each of a slot's 16 rows
    lookup_copies: int  # of the table of 4-bit weights; with fewer than 32, lookups have bank conflicts
    input_elements: int  # of a GEMV's input, over all columns, unless a norm needs more


# The first that fits is taken. An input that is not whole in shared memory is read again for each tile.
_LAYOUTS = (
    _Layout(1024, 32, 32_768),
    _Layout(512, 32, 32_768),
    _Layout(512, 16, 32_768),
    _Layout(512, 16, 16_384),
    _Layout(512, 16, 8192),
    _Layout(1024, 8, 8192),  # for heads over 256
    _Layout(512, 8, 4096),
)


class MegakernelConfig(NamedTuple):
    """Tuned on an H200 with Llama-3.2-1B's shape. Each field is a C++ constant of the same name, in capitals."""

    producer_warps: int = 4
    max_unsplit_slots: int = 6  # of keys and values, up to which one block is faster than a merge of splits
    max_polls: int = 1 << 22
    max_in_flight: int = 3  # full slots


CONFIG = MegakernelConfig()


class MegakernelBuild(NamedTuple):
    lowering: Lowering
    kernel: CudaKernel


def build_for(network: Network, shape: StepShape, gpu: DeviceInfo, int8_weights: Int8Weights | None) -> MegakernelBuild:
    """Raises Refusal if the kernel cannot run the network. It is compiled at its first launch."""
    if (key := (shape, gpu, int8_weights, CONFIG)) not in network.builds:
        lowering = _lower(network, shape, gpu.sm_count, int8_weights)
        network.builds[key] = MegakernelBuild(lowering, _kernel(_settings(lowering, gpu), _dispatch(lowering), gpu))
    build: MegakernelBuild = network.builds[key]
    return build


def _lower(network: Network, shape: StepShape, blocks: int, int8_weights: Int8Weights | None) -> Lowering:
    lowering = Lowering(shape, blocks, network.dtype, network.device, CONFIG.max_unsplit_slots)
    *body, head = network.stages if int8_weights is None else in_int8(network.stages, int8_weights)
    assert isinstance(head, GemvStage)
    for stage in with_low_rank_stages([*body, replace(head, writes_logits=True)]):
        header, kind = type(stage).__module__.rpartition(".")[2], type(stage).__name__.removesuffix("Stage")
        if shape.is_draft and stage.mixes_tokens:
            header, kind = f"draft_{header}", f"Draft{kind}"
        lowering.add(header, kind, stage.lower)
    return lowering


def _settings(lowering: Lowering, gpu: DeviceInfo) -> str:
    sizes = _SIZES | lowering.sizes | {"table_words": len(lowering.words)}
    sizes |= {"has_codebook": lowering.codebook is not None, "has_scale_table": lowering.scale_table is not None}
    # Hopper is too fast for the leaner ones: they would bound it by the consumers, and not by its memory.
    layouts = _LAYOUTS[:1] if gpu.capability == 90 else _LAYOUTS
    found = next(filter(None, (_divided(lowering, sizes, layout, gpu.shared_bytes) for layout in layouts)), {})
    require(found, "the model is too wide for it, at this batch")
    constants = {"columns": lowering.columns, "blocks": lowering.blocks, "shared_bytes": gpu.shared_bytes}
    constants |= found | CONFIG._asdict() | {"page_tokens": PAGE_TOKENS, "low_first": lowering.low_first}
    constants["is_draft"] = lowering.is_draft
    return "\n".join(config_lines(constants, "identity", lowering.dtype))


def _divided(lowering: Lowering, sizes: dict[str, int], layout: _Layout, shared_bytes: int) -> dict[str, int] | None:
    """Returns `sizes` with those of the ring and the input, or None if the layout leaves too few slots."""
    part = 2 * layout.row_bytes  # a part of an input ends where a slot does, even one of 4-bit weights
    budget = ceil_div(max(layout.input_elements // lowering.columns, sizes["whole_width"]), part) * part
    width = min(ceil_div(max(lowering.input_widths), 64) * 64, budget)
    sizes = sizes | {"input_width": width, "row_bytes": layout.row_bytes, "lookup_copies": layout.lookup_copies}
    slots = (shared_bytes - _storage_bytes(lowering.columns, sizes)) // (16 * (layout.row_bytes + 16))
    fits_registers = lowering.columns <= 8 or lowering.columns * width <= _LAYOUTS[0].input_elements
    fits = slots >= _MIN_SLOTS and fits_registers and layout.row_bytes >= sizes["head_bytes"]
    return sizes | {"slots": min(slots, _MAX_SLOTS)} if fits else None


def _storage_bytes(columns: int, sizes: dict[str, int]) -> int:
    """Returns an upper bound on `sizeof(DecodeStorage)`."""
    gemv_input = columns * (2 * sizes["input_width"] + 4 * sizes["input_padding"])
    partial_sums = 2 * CONSUMER_WARPS * max(columns, 8) * 18 * 4
    per_column = CONSUMER_WARPS * 12 + 10 * sizes["max_top_k"] + sizes["max_experts"]
    lookup = 1024 * sizes["lookup_copies"] * sizes["has_codebook"]
    tables = 4 * sizes["table_words"] + lookup + 1024 * sizes["has_scale_table"]
    return tables + max(gemv_input, sizes["scratch_bytes"]) + partial_sums + columns * per_column + 320


def _dispatch(lowering: Lowering) -> str:
    """Returns network.cuh, whose `run_stage` runs a role's part of one entry's stage, and returns the entry's size."""
    headers = sorted({header for header, _, _ in lowering.kinds})
    lines = [f'#include "stages/{header}.cuh"' for header in headers]
    lines += ["template <typename Role>", "DEVICE int run_stage(Params params, Role& role) {"]
    lines += ["  switch (params.words[0]) {"]
    for (_, kind, words), number in lowering.kinds.items():
        lines.append(f"    case {number}: role.run({kind}{{params}}); return {words};")
    return "\n".join([*lines, "  }", "  __builtin_unreachable();", "}"])


@functools.cache
def _kernel(settings: str, dispatch: str, gpu: DeviceInfo) -> CudaKernel:
    source, headers = Path(__file__).with_name("step.cu"), {"settings.cuh": settings, "network.cuh": dispatch}
    arch, threads = nvrtc_arch(gpu), 32 * (CONSUMER_WARPS + CONFIG.producer_warps)
    return CudaKernel(source, "decode_megakernel", headers, arch, threads, gpu.shared_bytes, cooperative=True)
