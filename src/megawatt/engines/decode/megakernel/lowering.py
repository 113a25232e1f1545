"""Turns stages into what the kernel needs: a C++ type for each distinct one, and a table of their parameters."""

import enum
import struct
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.engines.decode.cache import DecodeCache
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.refusal import Refusal

CONSUMER_WARPS = 8
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.int8: "i8", torch.uint8: "u8"}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

Fields = Mapping[str, Any]  # of a C++ struct, in its order; None leaves a field at its default
RopeFn = Callable[[int], tuple[Tensor, Tensor]]


class Cpp(str):
    """C++ source, which goes into a struct as it is."""

    __slots__ = ()


class StepShape(NamedTuple):
    """What a build is compiled for. A step may leave its last columns unused."""

    columns: int
    is_draft: bool = False  # the columns are consecutive tokens of one row


class StepState(NamedTuple):
    """What may change between the steps of one engine."""

    cache: DecodeCache
    ropes: Mapping[RopeFn, tuple[Tensor, Tensor]]


class BufferRegion(enum.Enum):
    """The buffers of split attention lie after the others, since their readers reset them."""

    EVERY_STEP = enum.auto()
    SPLITS = enum.auto()


class Lowering:
    """Collects one network's stages for a shape of step. Its methods raise Refusal for what the kernel cannot take.

    A method that returns `Cpp` adds a run-time parameter to the current stage's entry of the table.
    """

    def __init__(
        self, shape: StepShape, blocks: int, dtype: torch.dtype, device: torch.device, unsplit_slots: int
    ) -> None:
        (self.columns, self.is_draft), self.blocks, self.dtype, self.device = shape, blocks, dtype, device
        self.rows = 1 if self.is_draft else self.columns
        self.unsplit_slots = unsplit_slots
        self.words: list[int] = []
        self.late: list[tuple[int, Callable[[StepState], Tensor | int]]] = []  # by their index in `words`
        self.tensors: list[Tensor] = []  # whose addresses are in `words`
        self.kinds: dict[tuple[str, str, int], int] = {}  # header, C++ type and words, to their number
        self.region_bytes = dict.fromkeys(BufferRegion, 0)
        self.ropes: dict[RopeFn, None] = {}
        self.sizes: dict[str, int] = {}
        self.input_widths: set[int] = set()
        self.codebook: Tensor | None = None
        self.scale_table: Tensor | None = None
        self.low_first = self.has_dropout = False
        self.position_count = 1 << 31  # of the shortest table of positions
        self._offsets: dict[object, int] = {}
        self._variants: dict[object, dict[Hashable, int]] = {}
        self._entry = self._next_block = 0

    def add(self, header: str, kind: str, lower: Callable[["Lowering"], Fields]) -> None:
        self._entry = len(self.words)
        self.words.append(0)
        key = header, f"{kind}<{kind}Config{render(lower(self))}>", len(self.words) - self._entry
        self.words[self._entry] = self.kinds.setdefault(key, len(self.kinds))

    def at_least(self, **sizes: int) -> None:
        """Raises sizes of the block's shared storage."""
        self.sizes |= {name: max(size, self.sizes.get(name, 0)) for name, size in sizes.items()}

    def integer(self, value: int) -> Cpp:
        return self._param(value)

    def real(self, value: float) -> Cpp:
        return self._param(*struct.unpack("I", struct.pack("f", value)))

    def first_block(self, tiles: int) -> Cpp:
        """Deals out a stage's tiles, beginning where the last stage's ended, so that all blocks read as many bytes."""
        first, self._next_block = self._next_block, (self._next_block + tiles) % self.blocks
        return self.integer(first)

    def tensor(self, x: Tensor | None, *dtypes: torch.dtype, align: int = 1, kind: str | None = None) -> Cpp | None:
        """Adds a contiguous tensor's address. It has one of the dtypes, by default that of the activations."""
        if x is None:
            return None
        require(x.is_contiguous(), "a weight is not contiguous")
        return self.address(x, *dtypes, align=align, kind=kind)

    def address(self, x: Tensor, *dtypes: torch.dtype, align: int = 1, kind: str | None = None) -> Cpp:
        require(type(x) in (Tensor, nn.Parameter), "a weight is sharded, or quantised in another format")
        require(
            x.device == self.device and x.dtype in (dtypes or (self.dtype,)), "its weights differ in dtype or device"
        )
        require(x.data_ptr() % align == 0, f"a weight is not aligned to {align} bytes")
        self.tensors.append(x)
        return self._param(*split_address(x), kind=kind or _TYPES.get(x.dtype, "u8"))

    def late_address(self, read: Callable[[StepState], Tensor]) -> Cpp:
        self.late.append((len(self.words), read))
        return self._param(0, 0)

    def late_integer(self, read: Callable[[StepState], int]) -> Cpp:
        self.late.append((len(self.words), read))
        return self._param(0)

    def allocate(self, nbytes: int, region: BufferRegion = BufferRegion.EVERY_STEP) -> int:
        """Returns an offset within the region. Each buffer begins a line of L2."""
        offset = self.region_bytes[region]
        self.region_bytes[region] += ceil_div(nbytes, 128) * 128
        return offset

    def output(self, buffer: Any) -> Cpp:
        self._offsets[buffer] = self.allocate(self.columns * ceil_div(buffer.width, 16) * 32)
        return self.integer(self._offsets[buffer])

    def buffer(self, buffer: Any, variant: Hashable = None) -> Cpp | None:
        """Adds the offset of an earlier stage's output. Its low bits number the variants in which it is read."""
        if buffer is None:
            return None
        variants = self._variants.setdefault(buffer, {None: 0})
        require((number := variants.setdefault(variant, len(variants))) < 16, "too many norms read one buffer")
        return self.integer(self._offsets[buffer] + number)

    def _param(self, *words: int, kind: str | None = None) -> Cpp:
        index = len(self.words) - self._entry
        self.words += words
        return Cpp(f"{{{index}}}" if kind is None else f"{{{index}, Type::{kind}}}")


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def expect(x: Tensor, dtype: torch.dtype, *last_sizes: int) -> Tensor:
    """Returns a tensor that is known only at a step, after checking that it has the layout that the kernel assumes."""
    if x.dtype != dtype or x.shape[-len(last_sizes) :] != last_sizes or not x.is_contiguous():
        raise RuntimeError(f"the megakernel expected {dtype} ending in {last_sizes}, got {x.dtype} {tuple(x.shape)}")
    return x


def split_address(x: Tensor) -> tuple[int, int]:
    high, low = divmod(x.data_ptr(), 1 << 32)
    return low, high


def render(value: Any) -> str:
    """Returns a C++ initialiser."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f".{name} = {render(x)}" for name, x in value.items() if x is not None) + "}"
    return f"{value!r}f" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
