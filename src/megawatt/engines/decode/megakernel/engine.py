"""The decode engine that launches step.cu, over the model's own weights."""

import array
import contextlib
import functools
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.columns import MAX_POSITIONS, Places, step_in_parts
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.megakernel import sampler
from megawatt.engines.decode.megakernel.build import MAX_COLUMNS, MegakernelBuild, build_for
from megawatt.engines.decode.megakernel.lowering import BufferRegion, StepShape, StepState, require, split_address
from megawatt.engines.decode.megakernel.network import Network
from megawatt.engines.decode.megakernel.stages import DeltaRuleStage, ExpertsStage, Stage
from megawatt.ops.seed import draw_seed
from megawatt.runtime.arithmetic import next_power_of_two
from megawatt.runtime.cuda import why_no_nvrtc
from megawatt.runtime.device import device_info
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.targets import DeviceInfo

_DECODE_ARGS = struct.Struct(f"10P{2 + 3 * MAX_COLUMNS}i")  # `DecodeArgs`, in arguments.cuh
# Measured on an H200. A position brings some experts of its own, and a recurrence takes positions one by one.
_POSITION_COSTS = {Stage: 0.01, DeltaRuleStage: 0.05, ExpertsStage: 0.3}
_FAULTS = {
    1: (RuntimeError, "the decoding kernel gave up waiting for one of its own blocks; the results are not usable"),
    2: (IndexError, "tokens must be within the model's vocabulary"),
}


def why_not_on(weight: Tensor) -> str | None:
    if device_info(weight).capability < 80 or weight.dtype not in (torch.bfloat16, torch.float16):
        return "it takes bfloat16 and float16 on an NVIDIA GPU from sm_80 on"
    return why_no_nvrtc(weight)


def why_not(network: Network, columns: int) -> str | None:
    try:
        _build(network, _batch_shape(columns), None)
    except Refusal as refusal:
        return str(refusal)
    return None


def gpu_of(network: Network) -> DeviceInfo:
    return device_info(torch.empty(0, device=network.device))


def _batch_shape(columns: int) -> StepShape:
    require(columns <= MAX_COLUMNS, f"it takes batches of up to {MAX_COLUMNS}, and got {columns}")
    return StepShape(next_power_of_two(columns))


def _build(network: Network, shape: StepShape, int8_weights: Int8Weights | None) -> MegakernelBuild:
    return build_for(network, shape, gpu_of(network), int8_weights)


class MegakernelEngine:
    def __init__(self, network: Network, cache: DecodeCache, int8_weights: Int8Weights | None) -> None:
        self.network, self.cache, self.int8_weights = network, cache, int8_weights
        self.fault = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=network.device.type == "cuda")
        self.launchers: dict[StepShape, _Launcher] = {}

    @property
    def is_healthy(self) -> bool:
        return not self.fault

    @functools.cached_property
    def position_cost(self) -> float:
        """Returns about what one more position of a row adds to a step, in plain steps."""
        if not self._draft_shape.is_draft:
            return 1.0
        cost = max(_POSITION_COSTS.get(type(stage), _POSITION_COSTS[Stage]) for stage in self.network.stages)
        return cost if self._draft_shape.columns == MAX_POSITIONS else cost + 1 / self._draft_shape.columns

    @functools.cached_property
    def _draft_shape(self) -> StepShape:
        """Returns the widest that fits. One build serves all drafts, since unused columns cost little."""
        for columns in (MAX_POSITIONS, 4, 2):
            with contextlib.suppress(Refusal):
                _build(self.network, shape := StepShape(columns, is_draft=True), self.int8_weights)
                return shape
        return StepShape(1)

    def check(self) -> None:
        if code := int(self.fault):
            error, message = _FAULTS[code]
            raise error(message)

    def precompiling(self) -> contextlib.AbstractContextManager[Any]:
        """Builds the kernels of a step, a draft and the samplers, on threads that the context's end awaits."""
        network = self.network
        if self.launchers or network.device.type != "cuda":
            return contextlib.nullcontext()
        pool = ThreadPoolExecutor()
        _build(network, _batch_shape(len(self.cache.lengths)), self.int8_weights).kernel.precompile(pool)
        if self.cache.history > 1 and self._draft_shape.is_draft:
            _build(network, self._draft_shape, self.int8_weights).kernel.precompile(pool)
        if sampler.takes(network.vocab_size, torch.empty(0, dtype=network.dtype, device=network.device)):
            for is_greedy in (True, False):
                sampler.kernel_for(network.vocab_size, network.dtype, is_greedy, gpu_of(network)).precompile(pool)
        return pool

    def step(self, tokens: Tensor, rows: Sequence[int], running: Tensor | None) -> Tensor:
        """Feeds each token to its row, and returns the logits. A column that is not running costs nothing."""
        self.check()
        if (places := Places.of(self.cache, rows)).repeats_a_row:
            return step_in_parts(self._step, self._draft_shape.columns, tokens, places, running)
        return self._step(tokens, places, running)

    def _step(self, tokens: Tensor, places: Places, running: Tensor | None) -> Tensor:
        shape = self._draft_shape if places.repeats_a_row else _batch_shape(len(tokens))
        if shape not in self.launchers:
            self.launchers[shape] = _Launcher(_build(self.network, shape, self.int8_weights), self.fault)
        logits = tokens.new_empty((len(tokens), self.network.vocab_size), dtype=self.network.dtype)
        self.launchers[shape].launch(self.cache, logits, tokens, places, running)
        return logits


class _Launcher:
    """One build's activations, and its table on the device."""

    def __init__(self, build: MegakernelBuild, fault: Tensor) -> None:
        (self.lowering, self.kernel), self.fault = build, fault
        self.blocks, nbytes = self.lowering.blocks, sum(self.lowering.region_bytes.values())
        # All ones is the sentinel for an unwritten word.
        self.activations, self.stale = torch.full((2, nbytes), -1, dtype=torch.int8, device=self.lowering.device)
        self.state: StepState | None = None  # for which the table was made
        self.key: object = None

    def launch(
        self, cache: DecodeCache, logits: Tensor, tokens: Tensor, places: Places, running: Tensor | None
    ) -> None:
        lowering, unused, (rows, slots, positions) = self.lowering, [0] * (MAX_COLUMNS - len(tokens)), places
        if min(positions) < 0 or max(positions) >= lowering.position_count:
            raise ValueError(f"positions must be in [0, {lowering.position_count - 1}], got {positions}")
        ropes = {tables: tables(max(positions) + 1) for tables in lowering.ropes}
        if (key := (cache.version, [id(x) for pair in ropes.values() for x in pair])) != self.key:
            self._upload_table(StepState(cache, ropes))
            self.key = key
        fields = (
            logits, self.table, tokens, running, lowering.codebook, lowering.scale_table,
            draw_seed(tokens) if lowering.has_dropout else None, self.activations, self.stale, self.fault,
            lowering.region_bytes[BufferRegion.EVERY_STEP] // 16,
            len(rows), *rows, *unused, *slots, *unused, *positions, *unused,
        )  # fmt: skip
        self.kernel.run(self.blocks, _DECODE_ARGS, fields)
        self.activations, self.stale = self.stale, self.activations

    def _upload_table(self, state: StepState) -> None:
        words = array.array("I", [*self.lowering.words, 0, 0, 0])  # the kernel reads four at a time
        for index, read in self.lowering.late:
            if isinstance(value := read(state), Tensor):
                words[index], words[index + 1] = split_address(value)
            else:
                words[index] = value
        self.table = torch.frombuffer(words, dtype=torch.int32).to(self.lowering.device, non_blocking=True, copy=True)
        self.state = state
