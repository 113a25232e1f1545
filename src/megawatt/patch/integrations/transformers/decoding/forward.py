"""Runs the model's own forward over our cache."""

import contextlib
import threading
from typing import Any

from torch import Tensor
from transformers import masking_utils

from megawatt.engines.decode.views import CacheView, StepView
from megawatt.graph.monitor import Unmonitored
from megawatt.patch.integrations.transformers.config import ConfigView
from megawatt.patch.integrations.transformers.decoding.adapter import PromptAdapter, StateShapes, StepAdapter
from megawatt.patch.integrations.transformers.decoding.stock_cache import CacheLayout
from megawatt.patch.integrations.transformers.decoding.support import cache_name
from megawatt.patch.integrations.transformers.experts_switch import for_decoding
from megawatt.patch.integrations.transformers.mask import left_padding
from megawatt.runtime.backends import within_an_op


class ModelForward:
    def __init__(self, model: Any, shapes: StateShapes) -> None:
        self.model, self.layout, self.shapes = model, CacheLayout.of(model.config), shapes
        self._cache_name, self._keeps_logits = cache_name(model), model._supports_logits_to_keep()
        # A model of text and images may make its decoder's masks itself, with the stock functions.
        makes_masks = model.config.get_text_config() is not model.config and hasattr(model, "create_masks_for_generate")
        configs = (vars(module).get("config") for module in model.get_decoder().modules()) if makes_masks else ()
        self._mask_config: Any = next((config for config in configs if type(config) is ConfigView), None)
        self._lock = threading.Lock()  # a step switches the model's experts

    def __call__(self, view: CacheView, tokens: Tensor) -> Tensor:
        is_step = isinstance(view, StepView)
        mask = view.mask if isinstance(view, StepView) else left_padding(view.starts, view.length)
        experts = for_decoding(self.model) if is_step else contextlib.nullcontext()
        with self._lock, within_an_op.set_to(True), Unmonitored(experts):
            logits = self.logits(is_step, tokens, view.positions, mask, 1, view)
        return logits[:, -1].contiguous()

    def logits(
        self, is_step: bool, tokens: Tensor, positions: Tensor, mask: Tensor, last: Tensor | int, view: Any
    ) -> Tensor:
        """Returns logits [B, n, V], of which the last position's come last. `last` is the model's `logits_to_keep`."""
        adapter = (StepAdapter if is_step else PromptAdapter)(view, self.layout.sliding, self.shapes, mask)
        masks = mask if self._mask_config is None else self._masks(mask, positions, adapter)
        options = {self._cache_name: adapter} | ({"logits_to_keep": last} if self._keeps_logits else {})
        logits: Tensor = self.model(
            input_ids=tokens, attention_mask=masks, position_ids=positions, use_cache=True, return_dict=True, **options
        ).logits
        adapter.check_use(self.layout.keyed)
        return logits

    def _masks(self, mask: Tensor, positions: Tensor, adapter: Any) -> dict[str, Any]:
        """Returns the mask of each type of layer, as the stock loop passes them when its cache is static."""
        config, like_embeddings = self._mask_config, positions[:, :, None].to(self.model.dtype)
        makers = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
        kinds = dict.fromkeys(getattr(config, "layer_types", None) or ["full_attention"])
        return {kind: makers[kind](config, like_embeddings, mask, adapter) for kind in kinds}
