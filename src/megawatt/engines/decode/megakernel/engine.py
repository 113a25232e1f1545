"""Launches of step.cu, over the model's own weights."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.megakernel import build
from megawatt.engines.decode.megakernel.sampler import HopperSampler
from megawatt.engines.decode.network import Matrix, Network
from megawatt.engines.decode.prefill import prefill
from megawatt.runtime.device import device_info

_STEP = struct.Struct("14P2i2f")
_FAULTS = {
    1: (RuntimeError, "the decoding kernel gave up waiting for one of its own blocks; the results are not usable"),
    2: (IndexError, "tokens must be within the model's vocabulary"),
}


def why_not(network: Network, batch: int) -> str | None:
    return build.ModelShape.of(network, batch, device_info(network.embedding).sm_count, int8=False).why_not()


class Megakernel:
    sampler = HopperSampler

    def __init__(self, network: Network, cache: KVCache, copies: Int8Weights | None) -> None:
        first, self.network, self.cache, self.copies = network.embedding, network, cache, copies
        self.sizes = build.ModelShape.of(network, len(cache.starts), device_info(first).sm_count, copies is not None)
        self.kernel = build.kernel_for(self.sizes, network.activation, first.dtype, build.TUNING)
        self.mail = first.new_empty(2 * (self.sizes.layers + 1) * self.sizes.mail_bytes, dtype=torch.int8)
        self.fault = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=first.is_cuda)
        self.capacity, self.rotations = 0, [first[:0]]

    @property
    def is_sound(self) -> bool:
        return not self.fault

    def prefill(self, prompt: Tensor) -> Tensor:
        self.mail.fill_(-1)
        return prefill(self.network, self.cache, prompt, self._rotations())

    def step(self, tokens: Tensor, running: Tensor | None) -> Tensor:
        network, cache = self.network, self.cache
        self.check()
        if self.capacity != cache.capacity:
            self._lay_out()
        logits = tokens.new_empty((self.sizes.batch, self.sizes.vocabulary), dtype=torch.float32)
        fields = (
            logits, self.layers, *self._fields(network.head), network.embedding, network.norm, *self._rotations(),
            tokens, cache.starts, running, self.mail, self.fault,
            cache.capacity, cache.length, network.eps, network.scale * math.log2(math.e),
        )  # fmt: skip
        self.kernel.run(self.sizes.blocks, _STEP, fields)
        return logits

    def check(self) -> None:
        if code := int(self.fault):
            kind, message = _FAULTS[code]
            raise kind(message)

    def _lay_out(self) -> None:
        """The table of `Layer`s, for the cache as it now is."""
        device, rows = self.mail.device, []
        for index, layer in enumerate(self.network.layers):
            matrices = [x for each in layer.matrices for x in self._fields(each)]
            tensors = *matrices, *layer.norms, *self.cache.layers[index]
            rows.append([*(0 if x is None else x.data_ptr() for x in tensors), layer.window])
        self.layers = torch.tensor(rows, device="cpu").to(device, non_blocking=True)
        self.capacity = self.cache.capacity

    def _rotations(self) -> list[Tensor]:
        if len(self.rotations[0]) != self.cache.capacity:
            positions = torch.arange(self.cache.capacity, device=self.mail.device)
            self.rotations = [table.contiguous() for table in self.network.rotary(positions)]
        return self.rotations

    def _fields(self, matrix: Matrix) -> Sequence[Any]:
        return *((matrix.weight, None) if self.copies is None else self.copies.of(matrix.weight)), matrix.bias
