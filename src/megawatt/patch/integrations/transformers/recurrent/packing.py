"""The patch of a model with mixers, which tells them where documents start whenever its attention tells them apart."""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph.origin import forwards_of, with_inner_code
from megawatt.graph.proxy import target_of
from megawatt.patch.base import ForwardPatch, Patch, patch_of
from megawatt.patch.integrations.transformers.recurrent.boundaries import (
    is_packed,
    keyword_for,
    starts_of_indices,
    starts_of_offsets,
)
from megawatt.runtime.modes import is_capturing

_ATTENTION_MASK = re.compile(r"create_(?!recurrent_)\w*mask")


class PackingPatch(ForwardPatch):
    pattern = "packing"

    def __init__(self, module: nn.Module, mixers: list[nn.Module], forward: Any) -> None:
        super().__init__(module)
        self._keyword = keyword_for(mixers)
        self._parameters = list(inspect.signature(type(module).forward).parameters)[1:]
        codes = list(with_inner_code(forward.__code__))
        self._has_attention = any(_ATTENTION_MASK.fullmatch(name) for code in codes for name in code.co_names)
        self._masks_by_position = any(map(_names_positions_for_a_mask, (x for code in codes for x in code.co_consts)))
        defaults = sys.modules["transformers.utils.generic"].merge_with_config_defaults.__code__
        self._checkpoints_need_gradients = any("is_grad_enabled" in x.co_names for x in with_inner_code(defaults))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Hands out the starts on every path, since they change the result."""
        starts = self._starts_of(dict(zip(self._parameters, args, strict=False)) | kwargs) if self.enabled else None
        if starts is None:
            return super().__call__(*args, **kwargs)
        kwargs[self._keyword] = starts
        if torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        with is_packed.set_to(True):
            return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)

    def _starts_of(self, given: dict[str, Any]) -> Tensor | None:
        positions, offsets, indices = given.get("position_ids"), given.get("cu_seq_lens_q"), given.get("seq_idx")
        x = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if x is None or x.shape[1] < 2 or (positions is None and offsets is None and indices is None):
            return None
        (rows, length), mask = x.shape[:2], given.get("attention_mask")
        if positions is not None and positions.ndim == 3:  # of four rows, the first is the text's
            positions = positions[0] if positions.shape[0] == 4 else None
        if self._has_attention and "flash" not in str(target_of(self.module.config)._attn_implementation):
            if positions is None or mask is not None or not self._masks_by_position or self._has_cache(given):
                return None
            starts = starts_of_indices(positions - torch.arange(length, device=positions.device))
        elif mask is not None and not (isinstance(mask, Tensor) and mask.all()):
            return None
        elif offsets is not None:
            starts = starts_of_offsets(offsets, rows, length)
        elif not self._has_attention and indices is not None:
            starts = starts_of_indices(indices)
        elif self._has_attention and positions is not None and rows == 1:
            starts = starts_of_indices((positions == positions.min()).cumsum(1))
        else:
            return None
        # The stock mask waits for the GPU here too.
        may_be_packed = torch.compiler.is_compiling() or is_capturing(starts) or starts.any()
        return starts.expand(rows, -1).contiguous() if may_be_packed else None

    def _has_cache(self, given: dict[str, Any]) -> bool:
        """Returns whether the call has a cache or will make one, with which its masks ignore the positions."""
        model: Any = self.module
        wanted = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
        checkpoints = getattr(model, "gradient_checkpointing", False) and model.training
        checkpoints = checkpoints and (torch.is_grad_enabled() or not self._checkpoints_need_gradients)
        return bool(wanted and not checkpoints) or any(hasattr(x, "update_conv_state") for x in given.values())


def helpers_in(root: nn.Module) -> Iterator[Patch]:
    for module in root.modules():
        layers = [child for child in module.children() if type(child) is nn.ModuleList]
        mixers = [part for each in layers for part in each.modules() if patch_of(part, "recurrent")]
        forwards = forwards_of(type(module))
        own = next((x for x in forwards if x.__module__.startswith("transformers.models.")), None) if mixers else None
        if own is not None and inspect.getfullargspec(own).varkw is not None:
            yield PackingPatch(module, mixers, own)


@contextlib.contextmanager
def documents_one_by_one(root: nn.Module) -> Iterator[None]:
    """Has the mixers of a model whose patches are switched off run the stock code on each packed document alone."""
    patches = [patch for module in root.modules() if (patch := patch_of(module, PackingPatch.pattern))]
    for patch in patches:
        patch.switch(True)
    try:
        yield
    finally:
        for patch in patches:
            patch.switch(False)


def _names_positions_for_a_mask(constant: Any) -> bool:
    """Returns whether a constant of a forward is a key `position_ids`, or a mask's keywords with that among them."""
    return constant == "position_ids" or (type(constant) is tuple and {"config", "position_ids"} <= set(constant))
