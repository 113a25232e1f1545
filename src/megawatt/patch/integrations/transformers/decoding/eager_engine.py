"""The engine for a model whose code must all run for each token, as a hook's must."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.prompts import Padding
from megawatt.patch.integrations.transformers.decoding.support import cache_name
from megawatt.runtime.backends import within_an_op


class EagerEngine:
    """Calls the model as the stock loop does, with a cache of transformers. Ours only counts each row's tokens."""

    is_healthy = True

    def __init__(self, model: Any, cache: DecodeCache) -> None:
        self._model, self.cache = model, cache
        self._options = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}

    def prefill(self, prompt: Tensor, starts: list[int], room: int, _: bool) -> tuple[Tensor, Padding]:
        self.cache.begin({row: prompt.shape[1] - start for row, start in enumerate(starts)}, room)
        self._options[cache_name(self._model)] = DynamicCache(config=self._model.config)
        columns = torch.arange(prompt.shape[1], device=prompt.device)
        self._mask = (columns >= torch.tensor(starts, device=prompt.device)[:, None]).long()
        return self._forward(prompt), {}

    def step(self, tokens: Tensor, rows: list[int], running: Tensor | None) -> Tensor:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def check(self) -> None:
        pass

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        with within_an_op.set_to(True):
            logits: Tensor = self._model(**inputs, use_cache=True, return_dict=True, **self._options).logits
        return logits[:, -1].contiguous()
