"""Runs the model's own forward over our cache."""

import contextlib
import threading
from typing import Any

from torch import Tensor
from transformers import masking_utils

from megawatt.engines.decode.chunks import ChunkView
from megawatt.engines.decode.views import CacheView, PromptView, StepView
from megawatt.graph.monitor import Unmonitored
from megawatt.patch.integrations.transformers.config import ConfigView
from megawatt.patch.integrations.transformers.decoding.adapter import (
    ChunkAdapter,
    PromptAdapter,
    StateShapes,
    StepAdapter,
)
from megawatt.patch.integrations.transformers.decoding.stock_cache import CacheLayout
from megawatt.patch.integrations.transformers.decoding.support import cache_name
from megawatt.patch.integrations.transformers.experts_switch import for_decoding
from megawatt.patch.integrations.transformers.mask import left_padding
from megawatt.runtime.backends import within_an_op
from megawatt.runtime.refusal import Refusal

View = CacheView | ChunkView
_ADAPTERS = {PromptView: PromptAdapter, ChunkView: ChunkAdapter, StepView: StepAdapter}


class ModelForward:
    def __init__(self, model: Any, shapes: StateShapes) -> None:
        self.model, self.layout, self.shapes = model, CacheLayout.of(model.config), shapes
        self._cache_name, self._keeps_logits = cache_name(model), model._supports_logits_to_keep()
        # A model of text and images may make its decoder's masks itself, with the stock functions.
        makes_masks = model.config.get_text_config() is not model.config and hasattr(model, "create_masks_for_generate")
        configs = (vars(module).get("config") for module in model.get_decoder().modules()) if makes_masks else ()
        self._mask_config: Any = next((config for config in configs if type(config) is ConfigView), None)
        self._lock = threading.Lock()  # a step switches the model's experts

    def __call__(self, view: View, tokens: Tensor) -> Tensor:
        mask = left_padding(view.starts, view.length) if isinstance(view, PromptView) else view.mask
        last = view.last if isinstance(view, ChunkView) else 1
        experts = for_decoding(self.model) if isinstance(view, StepView) else contextlib.nullcontext()
        with self._lock, within_an_op.set_to(True), Unmonitored(experts):
            return last_logits(view, self.logits(type(view), tokens, view.positions, mask, last, view))

    def logits(
        self, kind: type[View], tokens: Tensor, positions: Tensor, mask: Tensor, last: Tensor | int, view: Any
    ) -> Tensor:
        """Returns logits [B, n, V], of which the last position's come last. `last` is the model's `logits_to_keep`."""
        adapter = _ADAPTERS[kind](view, self.layout.sliding, self.shapes, mask)
        masks = mask if self._mask_config is None else self._masks(mask, positions, adapter)
        options = {self._cache_name: adapter} | ({"logits_to_keep": last} if self._keeps_logits else {})
        logits: Tensor = self.model(
            input_ids=tokens, attention_mask=masks, position_ids=positions, use_cache=True, return_dict=True, **options
        ).logits
        adapter.check_use(self.layout.keyed)
        if isinstance(adapter, ChunkAdapter) and not adapter.mask_windows.issuperset(self.layout.windows.values()):
            raise Refusal("its window is kept by the stock cache alone")
        return logits

    def _masks(self, mask: Tensor, positions: Tensor, adapter: Any) -> dict[str, Any]:
        """Returns the mask of each type of layer, as the stock loop passes them when its cache is static."""
        config, like_embeddings = self._mask_config, positions[:, :, None].to(self.model.dtype)
        makers = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
        kinds = dict.fromkeys(getattr(config, "layer_types", None) or ["full_attention"])
        return {kind: makers[kind](config, like_embeddings, mask, adapter) for kind in kinds}


def last_logits(view: View, logits: Tensor) -> Tensor:
    """Returns the logits of each row's last token, [rows, V]. A model without `logits_to_keep` computes them all."""
    if not isinstance(view, ChunkView):
        return logits[:, -1].contiguous()
    return logits[0].contiguous() if logits.shape[1] == len(view.last) else logits[0, view.last]
