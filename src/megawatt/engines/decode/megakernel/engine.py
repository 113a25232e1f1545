"""The decode engine that launches step.cu, over the model's own weights."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.megakernel import build
from megawatt.engines.decode.megakernel.sampler import HopperSampler
from megawatt.engines.decode.network import LinearWeights, Network
from megawatt.engines.decode.prefill import prefill
from megawatt.runtime.device import device_info

_DECODE_ARGS = struct.Struct("14P2i2f")  # `DecodeArgs`, in model.cuh
_FAULTS = {
    1: (RuntimeError, "the decoding kernel gave up waiting for one of its own blocks; the results are not usable"),
    2: (IndexError, "tokens must be within the model's vocabulary"),
}


def why_not(network: Network, batch: int) -> str | None:
    return build.ModelShape.of(network, batch, device_info(network.embedding).sm_count, int8=False).why_not()


class MegakernelEngine:
    sampler = HopperSampler

    def __init__(self, network: Network, cache: KVCache, int8_weights: Int8Weights | None) -> None:
        embedding, self.network, self.cache, self.int8_weights = network.embedding, network, cache, int8_weights
        batch, blocks = len(cache.starts), device_info(embedding).sm_count
        self.model_shape = shape = build.ModelShape.of(network, batch, blocks, int8_weights is not None)
        self.kernel = build.kernel_for(shape, network.activation, embedding.dtype, build.CONFIG)
        self.activations = embedding.new_empty(2 * (shape.layers + 1) * shape.activation_bytes, dtype=torch.int8)
        self.fault = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=embedding.is_cuda)
        self.capacity, self.rope_tables = 0, [embedding[:0]]

    @property
    def is_healthy(self) -> bool:
        return not self.fault

    def prefill(self, prompt: Tensor) -> Tensor:
        self.activations.fill_(-1)  # the sentinel for an unwritten word
        return prefill(self.network, self.cache, prompt, self._rope_tables())

    def step(self, tokens: Tensor, running: Tensor | None) -> Tensor:
        network, cache = self.network, self.cache
        self.check()
        if self.capacity != cache.capacity:
            self._build_layer_table()
        logits = tokens.new_empty((self.model_shape.batch, self.model_shape.vocab_size), dtype=torch.float32)
        fields = (
            logits, self.layer_table, *self._matrix_fields(network.lm_head), network.embedding, network.norm,
            *self._rope_tables(), tokens, cache.starts, running, self.activations, self.fault,
            cache.capacity, cache.length, network.eps, network.scale * math.log2(math.e),
        )  # fmt: skip
        self.kernel.run(self.model_shape.blocks, _DECODE_ARGS, fields)
        return logits

    def check(self) -> None:
        if code := int(self.fault):
            error, message = _FAULTS[code]
            raise error(message)

    def _build_layer_table(self) -> None:
        """Builds the device's array of `LayerParams`, with the KV cache's current addresses."""
        device, rows = self.activations.device, []
        for index, layer in enumerate(self.network.layers):
            matrices = [x for each in layer.matrices for x in self._matrix_fields(each)]
            tensors = *matrices, *layer.norms, *self.cache.layers[index]
            rows.append([*(0 if x is None else x.data_ptr() for x in tensors), layer.window])
        self.layer_table = torch.tensor(rows, device="cpu").to(device, non_blocking=True)
        self.capacity = self.cache.capacity

    def _rope_tables(self) -> list[Tensor]:
        if len(self.rope_tables[0]) != self.cache.capacity:
            positions = torch.arange(self.cache.capacity, device=self.activations.device)
            self.rope_tables = [table.contiguous() for table in self.network.rotary(positions)]
        return self.rope_tables

    def _matrix_fields(self, matrix: LinearWeights) -> Sequence[Tensor | None]:
        """Returns the fields of a `WeightMatrix`: values, scales and bias."""
        if self.int8_weights is None:
            return matrix.weight, None, matrix.bias
        return *self.int8_weights.get(matrix.weight), matrix.bias
