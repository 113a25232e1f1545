"""Builds step.cu for the shape of a model and a batch, and divides a block's shared memory."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from megawatt.engines.decode.megakernel.sampler import MAX_VOCAB_SIZE
from megawatt.engines.decode.network import Network
from megawatt.runtime.arithmetic import ceil_div, clamp
from megawatt.runtime.cuda import CudaKernel, config_lines

_SHARED_BYTES = 232_448
_CONSUMER_WARPS = 8
_MAX_INPUT_ELEMENTS = 32_768  # of a GEMV's input in shared memory, over the whole batch
_MAX_BATCH = 8


class MegakernelConfig(NamedTuple):
    """Tuned on an H200 with Llama-3.2-1B's shape. Each field is a C++ constant of the same name, in capitals."""

    row_bytes: int = 1024  # of each of a stage's 16 rows
    producer_warps: int = 2
    max_unsplit_keys: int = 384  # up to which one block is faster than a merge of splits
    max_polls: int = 1 << 22
    max_in_flight: int = 3  # stages; int8 waits longer for its activations, and takes one less


CONFIG = MegakernelConfig()


class ModelShape(NamedTuple):
    """Each field is a C++ constant of the same name, in capitals."""

    batch: int
    blocks: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    num_embeddings: int
    qk_norm: bool
    has_bias: bool
    int8: bool

    @classmethod
    def of(cls, network: Network, batch: int, blocks: int, int8: bool) -> "ModelShape":
        layer, (num_embeddings, hidden), head_dim = network.layers[0], network.embedding.shape, network.head_dim
        return cls(
            batch=batch, blocks=blocks, layers=len(network.layers), hidden=hidden, intermediate=len(layer.gate.weight),
            heads=len(layer.q.weight) // head_dim, kv_heads=len(layer.k.weight) // head_dim, head_dim=head_dim,
            vocab_size=len(network.lm_head.weight), num_embeddings=num_embeddings, qk_norm=layer.q_norm is not None,
            has_bias=any(matrix.bias is not None for matrix in network.matrices()), int8=int8,
        )  # fmt: skip

    @property
    def chunk_k(self) -> int:
        """Returns how many columns of a GEMV's input are in shared memory at once."""
        widest = max(self.hidden, self.intermediate, self.heads * self.head_dim)
        budget = max(_MAX_INPUT_ELEMENTS // self.batch, self.hidden)
        return min(ceil_div(widest, 64) * 64, ceil_div(budget, 2048) * 2048)

    @property
    def activation_bytes(self) -> int:
        """Returns `sizeof(LayerActivations)`, which activation_buffers.cuh asserts."""
        groups = self.batch * self.kv_heads
        elements = 2 * self.hidden + 2 * (self.heads + self.kv_heads) * self.head_dim
        split_out = self.batch * clamp(self.blocks // groups, 1, 16) * self.heads * self.head_dim
        return 2 * self.batch * (elements + self.intermediate) + 4 * split_out

    @property
    def storage_bytes(self) -> int:
        """Returns an upper bound on `sizeof(DecodeStorage)`."""
        attention = (_CONSUMER_WARPS + 2) * (self.heads // self.kv_heads) * (self.head_dim + 4) * 4
        per_sequence = 2 * _CONSUMER_WARPS * 18 * 4 + 64 * ceil_div(self.hidden, 16 * self.blocks) + 64
        layer_table, gemv_input = 224 * self.layers, self.batch * (2 * self.chunk_k + 32)
        return layer_table + max(attention, gemv_input) + self.batch * per_sequence + 512

    def stages(self, config: MegakernelConfig) -> int:
        return (_SHARED_BYTES - self.storage_bytes) // (16 * (config.row_bytes + 16))

    def why_not(self) -> str | None:
        if self.batch > _MAX_BATCH:
            return f"it takes batches of up to {_MAX_BATCH}, and got {self.batch}"
        if self.head_dim % 16 or self.head_dim > 128 or self.heads > _CONSUMER_WARPS * self.kv_heads:
            return f"it takes a head_dim that is a multiple of 16 up to 128, and GQA groups of up to {_CONSUMER_WARPS}"
        if self.hidden % 32 or self.intermediate % 32 or self.heads * self.head_dim % 32:
            return "it takes widths that are multiples of 32"
        if self.vocab_size > MAX_VOCAB_SIZE or self.stages(CONFIG) <= CONFIG.max_in_flight:
            return "the model is too wide for it, at this batch"
        return None


@functools.cache
def kernel_for(shape: ModelShape, activation: str, dtype: torch.dtype, config: MegakernelConfig) -> CudaKernel:
    constants = shape._asdict() | config._asdict() | {"stages": shape.stages(config), "shared_bytes": _SHARED_BYTES}
    constants |= {"chunk_k": shape.chunk_k, "activation_bytes": shape.activation_bytes}
    constants |= {"max_in_flight": config.max_in_flight - shape.int8}
    headers = {"settings.cuh": "\n".join(config_lines(constants, activation, dtype))}
    threads = 32 * (_CONSUMER_WARPS + config.producer_warps)
    source = Path(__file__).with_name("step.cu")
    return CudaKernel(source, "decode_megakernel", headers, "sm_90a", threads, _SHARED_BYTES, cooperative=True)
