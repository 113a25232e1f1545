"""Plans a chain of conv1d layers for chain.cu: its tiles, the order of its steps, and a block's shared memory."""

import functools
import itertools
import math
from typing import NamedTuple

from megawatt.runtime.arithmetic import ceil_div, clamp
from megawatt.runtime.targets import DeviceInfo

CONSUMER_THREADS = 256
MAX_LAYERS = 128  # whose parameters fit in a kernel's 32 KB
_MAX_POSITIONS = 32  # of all samples, which are a tile's accumulators
_MAX_GROUP_VECTORS = 8  # in a lane
_MIN_SLOTS, _MAX_SLOTS = 3, 8
_FIXED_SHARED_BYTES = 2048 + 16 * _MAX_SLOTS  # of ChainStorage


class ChainLayer(NamedTuple):
    """A convolution and what follows it. Activations are numbered: the chain's inputs, and then each layer's result."""

    sources: tuple[int, ...]  # one, or two whose channels are concatenated
    residual: int | None
    taps: int
    stride: int
    padding: int
    is_transposed: bool
    groups: int  # 0 for no norm
    eps: float
    activates: bool
    is_output: bool


class ConvChain(NamedTuple):
    samples: int
    shapes: tuple[tuple[int, int], ...]  # the channels and the length of each activation
    layers: tuple[ChainLayer, ...]
    activation: str  # of the layers that have one

    @property
    def inputs(self) -> int:
        return len(self.shapes) - len(self.layers)

    def floats(self, activation: int) -> int:
        return ceil_div(self.samples * math.prod(self.shapes[activation]), 4) * 4


class ChainPlan(NamedTuple):
    order: list[int]  # i to convolve layer i, and ~i to finish it
    offsets: dict[int, int]  # of each activation in shared memory, in floats
    rows: list[int]  # the output channels of each layer's tile
    group_channels: list[int]
    blocks: int
    constants: dict[str, int]


@functools.lru_cache(64)
def plan_for(chain: ConvChain, gpu: DeviceInfo) -> ChainPlan | None:
    """Returns None if the kernel cannot take the chain."""
    shapes, lengths = chain.shapes[chain.inputs :], [length for _, length in chain.shapes]
    if chain.samples * max(lengths) > _MAX_POSITIONS or max(len(chain.layers), 3 * chain.inputs) > MAX_LAYERS:
        return None
    vector, order = math.gcd(4, *lengths), _order(chain)
    pairs = list(zip(chain.layers, shapes, strict=True))
    widths = [channels // layer.groups if layer.groups else 1 for layer, (channels, _) in pairs]
    items = max(ceil_div(width * length, 32 * vector) for width, (_, length) in zip(widths, shapes, strict=True))
    if items > _MAX_GROUP_VECTORS:
        return None
    for at, (layer, (channels, length)) in enumerate(pairs):
        if not layer.groups:
            widths[at] = min(ceil_div(channels, CONSUMER_THREADS // 32), 32 * vector * items // length)
    offsets = _offsets(chain, order)
    activation_floats = max(offset + chain.floats(each) for each, offset in offsets.items())
    for max_rows in (8, 4, 2):
        limits = (min(max_rows, _MAX_POSITIONS // (chain.samples * length)) for _, length in shapes)
        rows = [clamp(ceil_div(channels, gpu.sm_count), 1, n) for (channels, _), n in zip(shapes, limits, strict=True)]
        slot_floats = CONSUMER_THREADS * max(n * layer.taps for n, layer in zip(rows, chain.layers, strict=True))
        slots = min((gpu.shared_bytes - _FIXED_SHARED_BYTES - 4 * activation_floats) // (4 * slot_floats), _MAX_SLOTS)
        if slots >= _MIN_SLOTS:
            tiles = max(ceil_div(channels, n) for (channels, _), n in zip(shapes, rows, strict=True))
            constants = {"samples": chain.samples, "inputs": chain.inputs, "layers": len(rows), "vector": vector}
            constants |= {"items": items, "slots": slots, "slot_floats": slot_floats}
            constants |= {"activation_floats": activation_floats, "shared_bytes": gpu.shared_bytes}
            return ChainPlan(order, offsets, rows, widths, min(tiles, gpu.sm_count), constants)
    return None


def _order(chain: ConvChain) -> list[int]:
    """Finishes a layer only when its result is needed, so that other work hides the wait for its sums."""
    order = list[int]()

    def finish(activation: int | None) -> None:
        if activation is not None and (at := activation - chain.inputs) >= 0 and ~at not in order:
            finish(chain.layers[at].residual)
            order.append(~at)

    for at, layer in enumerate(chain.layers):
        for source in layer.sources:
            finish(source)
        order.append(at)
    for activation in range(len(chain.shapes)):
        finish(activation)
    return order


def _offsets(chain: ConvChain, order: list[int]) -> dict[int, int]:
    """Places each activation in the first gap between those that a later step still reads."""
    last_read = dict[int | None, int]()
    for time, step in enumerate(order):
        layer = chain.layers[max(step, ~step)]
        last_read |= dict.fromkeys(layer.sources if step >= 0 else [layer.residual], time)
    births = [
        *((0, each) for each in range(chain.inputs)),
        *((t, chain.inputs + ~s) for t, s in enumerate(order) if s < 0),
    ]
    offsets = dict[int, int]()
    for time, new in births:
        live = sorted((at, at + chain.floats(each)) for each, at in offsets.items() if last_read.get(each, -1) >= time)
        spans = [(0, 0), *live, (1 << 62, 0)]
        offsets[new] = next(
            end for (_, end), (start, _) in itertools.pairwise(spans) if start - end >= chain.floats(new)
        )
    return offsets
