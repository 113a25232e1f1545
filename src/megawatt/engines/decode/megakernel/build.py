"""One build of step.cu: the sizes of a model and a batch, and how they share a block's memory."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from megawatt.engines.decode.megakernel.sampler import MAX_VOCABULARY
from megawatt.engines.decode.network import Network
from megawatt.runtime.arithmetic import ceil_div, clamp
from megawatt.runtime.cuda import CudaKernel, settings_of

_SHARED_BYTES = 232_448
_WARPS = 8
_INPUT_NUMBERS = 32_768  # of all the batch's vectors, on the desk at once
_MOST_VECTORS = 8


class Tuning(NamedTuple):
    """Measured on an H200 with the 1B shape."""

    line_bytes: int = 1024
    loaders: int = 2
    unsplit_keys: int = 384  # up to which one block is quicker than a merge
    most_tries: int = 1 << 22
    in_flight: int = 3  # pages, in 16 bits; int8 waits more for its mail, and takes one less


TUNING = Tuning()


class ModelShape(NamedTuple):
    batch: int
    blocks: int
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    embeddings: int
    head_norms: bool
    biased: bool
    int8: bool

    @classmethod
    def of(cls, network: Network, batch: int, blocks: int, int8: bool) -> "ModelShape":
        layer, (embeddings, hidden), head = network.layers[0], network.embedding.shape, network.head_size
        return cls(
            batch, blocks, len(network.layers), hidden, len(layer.gate.weight),
            len(layer.q.weight) // head, len(layer.k.weight) // head, head, len(network.head.weight), embeddings,
            layer.q_norm is not None, any(matrix.bias is not None for matrix in network.matrices()), int8,
        )  # fmt: skip

    @property
    def chunk(self) -> int:
        widest = max(self.hidden, self.inner, self.heads * self.head)
        return min(ceil_div(widest, 64) * 64, ceil_div(max(_INPUT_NUMBERS // self.batch, self.hidden), 2048) * 2048)

    @property
    def mail_bytes(self) -> int:
        """Of `Mail`, which asserts it."""
        groups, numbers = self.batch * self.kv_heads, 2 * self.hidden + 2 * (self.heads + self.kv_heads) * self.head
        shares = self.batch * clamp(self.blocks // groups, 1, 16) * self.heads * self.head
        return 2 * self.batch * (numbers + self.inner) + 4 * shares

    @property
    def desk_bytes(self) -> int:
        """No less than `Desk` takes."""
        attention = (_WARPS + 2) * (self.heads // self.kv_heads) * (self.head + 4) * 4
        per_vector = 2 * _WARPS * 18 * 4 + 64 * ceil_div(self.hidden, 16 * self.blocks) + 64
        return 224 * self.layers + max(attention, self.batch * (2 * self.chunk + 32)) + self.batch * per_vector + 512

    def slots(self, tuning: Tuning) -> int:
        return (_SHARED_BYTES - self.desk_bytes) // (16 * (tuning.line_bytes + 16))

    def why_not(self) -> str | None:
        if self.batch > _MOST_VECTORS:
            return f"it takes batches of up to {_MOST_VECTORS}, and got {self.batch}"
        if self.head % 16 or self.head > 128 or self.heads > _WARPS * self.kv_heads:
            return f"it takes heads that are multiples of 16 up to 128, in groups of up to {_WARPS}"
        if self.hidden % 32 or self.inner % 32 or self.heads * self.head % 32:
            return "it takes widths that are multiples of 32"
        if self.vocabulary > MAX_VOCABULARY or self.slots(TUNING) <= TUNING.in_flight:
            return "the model is too wide for it, at this batch"
        return None


@functools.cache
def kernel_for(sizes: ModelShape, activation: str, dtype: torch.dtype, tuning: Tuning) -> CudaKernel:
    numbers = sizes._asdict() | tuning._asdict() | {"slots": sizes.slots(tuning), "shared_bytes": _SHARED_BYTES}
    numbers |= {"chunk": sizes.chunk, "mail_bytes": sizes.mail_bytes, "in_flight": tuning.in_flight - sizes.int8}
    written, threads = (
        {"settings.cuh": "\n".join(settings_of(numbers, activation, dtype))},
        32 * (_WARPS + tuning.loaders),
    )
    source = Path(__file__).with_name("step.cu")
    return CudaKernel(source, "decode_megakernel", written, "sm_90a", threads, _SHARED_BYTES, cooperative=True)
