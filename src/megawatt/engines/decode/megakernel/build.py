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

MAX_COLUMNS = 16
_SHARED_BYTES = 232_448
_SLOT_BYTES = 16 * (1024 + 16)
_MIN_SLOTS = 4
_INPUT_ELEMENTS = 32_768  # of a GEMV's input in shared memory, over all columns, unless a norm needs more
_SIZES = {"scratch_bytes": 16, "max_experts": 1, "max_top_k": 1, "whole_width": 0, "input_padding": 4}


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


def build_for(network: Network, shape: StepShape, blocks: int, int8_weights: Int8Weights | None) -> MegakernelBuild:
    """Raises Refusal if the kernel cannot run the network. It is compiled at its first launch."""
    if (key := (shape, blocks, int8_weights, CONFIG)) not in network.builds:
        lowering = _lower(network, shape, blocks, int8_weights)
        network.builds[key] = MegakernelBuild(lowering, _kernel(_settings(lowering), _dispatch(lowering), CONFIG))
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


def _settings(lowering: Lowering) -> str:
    columns, sizes = lowering.columns, _SIZES | lowering.sizes
    # A part of an input ends where a slot does, and the widest slot has 2,048 weights of a row.
    budget = ceil_div(max(_INPUT_ELEMENTS // columns, sizes["whole_width"]), 2048) * 2048
    sizes["input_width"] = min(ceil_div(max(lowering.input_widths), 64) * 64, budget)
    sizes |= {"table_words": len(lowering.words), "has_codebook": lowering.codebook is not None}
    sizes["has_scale_table"] = lowering.scale_table is not None
    slots = (_SHARED_BYTES - _storage_bytes(columns, sizes)) // _SLOT_BYTES
    fits_registers = columns <= 8 or columns * sizes["input_width"] <= _INPUT_ELEMENTS
    require(slots >= _MIN_SLOTS and fits_registers, "the model is too wide for it, at this batch")
    constants = {"columns": columns, "blocks": lowering.blocks, "slots": slots, "shared_bytes": _SHARED_BYTES}
    constants |= sizes | CONFIG._asdict() | {"page_tokens": PAGE_TOKENS, "low_first": lowering.low_first}
    constants["is_draft"] = lowering.is_draft
    return "\n".join(config_lines(constants, "identity", lowering.dtype))


def _storage_bytes(columns: int, sizes: dict[str, int]) -> int:
    """Returns an upper bound on `sizeof(DecodeStorage)`."""
    gemv_input = columns * (2 * sizes["input_width"] + 4 * sizes["input_padding"])
    partial_sums = 2 * CONSUMER_WARPS * max(columns, 8) * 18 * 4
    per_column = CONSUMER_WARPS * 12 + 10 * sizes["max_top_k"] + sizes["max_experts"]
    tables = 4 * sizes["table_words"] + 32_768 * sizes["has_codebook"] + 1024 * sizes["has_scale_table"]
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
def _kernel(settings: str, dispatch: str, config: MegakernelConfig) -> CudaKernel:
    headers, threads = (
        {"settings.cuh": settings, "network.cuh": dispatch},
        32 * (CONSUMER_WARPS + config.producer_warps),
    )
    source = Path(__file__).with_name("step.cu")
    return CudaKernel(source, "decode_megakernel", headers, "sm_90a", threads, _SHARED_BYTES, cooperative=True)
