"""Convolutions' weights are channels-last while a model samples, and as they were for training and for saving."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.patch.base import Patch, patch_of


class LayoutPatch(Patch):
    pattern = "layout"
    is_moved = is_trained = False

    def install(self) -> None:
        super().install()
        self.hook = self.module.register_state_dict_pre_hook(_before_saving)

    def remove(self) -> None:
        super().remove()
        self.move(False)
        self.hook.remove()

    def move(self, to_last: bool) -> None:
        weight = self.module._parameters.get("weight")
        if weight is not None and (to_last or self.is_moved):
            layout = torch.channels_last if to_last else torch.contiguous_format
            with torch.inference_mode(False):
                weight.data = weight.data.contiguous(memory_format=layout)
        self.is_moved = to_last


def lay_out_for_sampling(modules: Iterable[nn.Module], weights: Sequence[Tensor]) -> None:
    """Not one that is being trained, since its optimizer's state would no longer match."""
    wanted = set(map(id, weights))
    for module in modules:
        weight = module._parameters.get("weight")
        if weight is not None and id(weight) in wanted and weight.is_contiguous() and _is_alone(weight):
            patch = _patch(module)
            if not (weight.requires_grad and (module.training or patch.is_trained or weight.grad is not None)):
                patch.move(True)


def lay_out_for_training(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.Conv2d) and getattr(module._parameters.get("weight"), "requires_grad", False):
            patch = _patch(module)
            patch.is_trained = True
            patch.move(False)


def _patch(module: nn.Module) -> Any:
    if patch_of(module, LayoutPatch.pattern) is None:
        LayoutPatch(module).install()
    return patch_of(module, LayoutPatch.pattern)


def _is_alone(weight: Tensor) -> bool:
    """Whoever holds a view of it, or a state_dict, expects to go on sharing its memory."""
    storage = weight.untyped_storage()
    whole = storage.nbytes() == weight.nbytes and not (weight.is_cpu and storage.is_shared())
    return whole and not weight.is_inference() and torch._C._storage_Use_Count(storage._cdata) <= 2


def _before_saving(module: nn.Module, *_: Any) -> None:
    """safetensors takes only contiguous tensors, and a copy would not pass on what is written into a state_dict."""
    patch: Any = patch_of(module, LayoutPatch.pattern)
    if patch is not None:
        patch.move(False)
