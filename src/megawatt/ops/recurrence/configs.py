"""The tiles of the portable kernels, and how the work is divided among programs."""

from typing import Any, NamedTuple

from megawatt.ops.recurrence.options import Recurrence
from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two
from megawatt.runtime.device import INTERPRETER, device_info, dot_precision


class ChunkTiles(NamedTuple):
    keys: int  # columns of a key
    values: int  # columns of a value
    warps: int
    stages: int
    registers: int | None = None  # a limit, so that another program fits the SM

    def options(self) -> dict[str, Any]:
        limit = {} if self.registers is None else {"maxnreg": self.registers}
        return {"num_warps": self.warps, "num_stages": self.stages} | limit


_MIN_PIECE = 512  # tokens
_TILES = {  # measured on an H100, at heads of 128 and of 64
    "prepare": ChunkTiles(128, 0, 4, 1, 168),
    "scan": ChunkTiles(256, 32, 4, 2),
    "intra": ChunkTiles(128, 128, 4, 2),
    "inter": ChunkTiles(128, 64, 8, 2),
}
_SMALL_TILES = {  # for fp32, for AMD, and for GPUs with 99 KB of shared memory
    "prepare": ChunkTiles(64, 0, 4, 1),
    "scan": ChunkTiles(256, 32, 4, 1),
    "intra": ChunkTiles(64, 64, 4, 1),
    "inter": ChunkTiles(128, 32, 8, 1),
}


def tiles_for(kernel: str, given: Recurrence) -> ChunkTiles:
    device, (key_width, value_width) = device_info(given.v), (int(x.shape[3]) for x in (given.k, given.v))
    is_large = device.capability and device.shared_bytes > 160_000
    is_tight = not is_large or given.v.dtype.itemsize > 2 or (kernel == "scan" and key_width > 128)
    tiles = (_SMALL_TILES if is_tight and device != INTERPRETER else _TILES)[kernel]
    if device.tensor_columns and given.v.dtype.itemsize > 2:
        tiles = tiles._replace(warps=16)  # whose accumulators stay in registers
    return tiles._replace(
        keys=clamp(next_power_of_two(key_width), 16, tiles.keys),
        values=clamp(next_power_of_two(value_width), 16, tiles.values),
    )


def shape_constants(given: Recurrence) -> dict[str, Any]:
    return {"K": int(given.k.shape[3]), "V": int(given.v.shape[3]), "PRECISION": dot_precision(given.v.dtype)}


def heads_per_program(given: Recurrence) -> int:
    """Returns how many of a key head's value heads share a program. With more, few programs would run for long."""
    group = int(given.v.shape[2] // given.k.shape[2])
    return max(count for count in range(1, 17) if group % count == 0)


def splits_for(given: Recurrence) -> int:
    """Returns into how many pieces each sequence is cut, so that few long ones fill the GPU.

    The pieces' first pass costs about what the scan itself does, so fewer than four would gain nothing.
    """
    (sequences, heads, key_width, value_width), device = given.state_shape, device_info(given.v)
    if key_width > 128 or not isinstance(tokens := given.v.shape[:2].numel(), int) or not tokens:
        return 1
    scans = sequences * heads * ceil_div(value_width, 64)
    splits = min(device.sm_count // scans, tokens // sequences // _MIN_PIECE)
    return splits if splits >= 4 else 1
