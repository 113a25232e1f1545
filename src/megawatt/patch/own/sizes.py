"""What the sizes of a model's weights say of its calls, before any has been traced."""

import math

import torch
from torch import Tensor, nn

from megawatt.patch.floor import Floor
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.ir import Value

_LAYER_MATRICES = 4
_MIN_REPLAYED_MATRICES = 4  # with fewer, the guard costs a small call more than its replay saves
_MAX_GRAPHED_WORK = 1 << 37  # multiply-adds in a layer's forward
_PADDINGS = (1, 8, 64, 128)  # the multiples that a head's vocabulary is rounded up to


def matrices_of(module: nn.Module) -> list[Tensor]:
    """Returns the weights that a GEMM may read. Quantised ones are stored as columns of bytes."""
    tables = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    return [x for x in module.parameters() if not nn.parameter.is_lazy(x) and x.ndim == 2 and id(x) not in tables]


def vocabulary_of(module: nn.Module) -> frozenset[int]:
    """Returns the numbers of classes by which a layer is known to be the head over the largest embedding."""
    size = max((part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)), default=0)
    return frozenset(ceil_div(size, each) * each for each in _PADDINGS if size)


class OwnFloor(Floor):
    """The floor of a module that may be many layers deep, and may take token ids or images."""

    def __init__(self, module: nn.Module) -> None:
        matrices = matrices_of(module)
        super().__init__(module, replays=len(matrices) >= _MIN_REPLAYED_MATRICES)
        self.weights //= max(len(matrices) // _LAYER_MATRICES, 1)
        self._widths, self._width = {n for x in matrices for n in x.shape}, min(x.shape[1] for x in matrices)
        strides = (part.stride for part in module.modules() if isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d))
        self._patch_size = math.prod(next(strides, ()))

    def gains_from_graphs(self, x: Value) -> bool:
        """Returns whether a layer's launches cost the host more than a graph's copies would cost the GPU."""
        return self.shape_of_tokens(x)[:-1].numel() * self.weights < _MAX_GRAPHED_WORK

    def shape_of_tokens(self, x: Tensor | Value) -> torch.Size:
        if not x.dtype.is_floating_point:
            return torch.Size((*x.shape, self._width))
        if x.ndim < 3 or (self._patch_size == 1 and x.shape[-1] in self._widths):
            return x.shape if x.ndim > 2 else torch.Size((*x.shape[:-1], 1, *x.shape[-1:]))
        return torch.Size((x.shape[0], x.shape[2:].numel() // self._patch_size, self._width))
