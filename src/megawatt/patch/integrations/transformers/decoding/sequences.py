"""The state of a call's sequences, which is in our cache or, once the model's own Python has taken over, in stock's."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from megawatt.engines.decode.chunks import ChunkRunner
from megawatt.engines.decode.equal_prompts import prefill_once_each
from megawatt.engines.decode.loop import MAX_RESERVED, run_step
from megawatt.engines.decode.prompts import Padding, PromptRunner
from megawatt.patch.integrations.transformers.decoding.analysis import DecodeSession, ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall, cache_in
from megawatt.patch.integrations.transformers.decoding.model_inputs import first_extra_input, text_positions
from megawatt.patch.integrations.transformers.decoding.prompt import check_length
from megawatt.patch.integrations.transformers.decoding.route import CallRoute
from megawatt.patch.integrations.transformers.decoding.stock_cache import StockCache
from megawatt.patch.integrations.transformers.decoding.stock_forward import DeferredCache, StockForward, with_cache
from megawatt.runtime.refusal import Refusal

MODEL_CHANGED = "the model changed in the course of the call"


class Sequences:
    """The state of one call's sequences.

    One of the `begin` methods runs the prompt and returns its last logits. `steps` is how many may follow.
    """

    def __init__(
        self, analysis: ModelAnalysis, session: DecodeSession, call: GenerateCall, route: CallRoute, steps: int
    ) -> None:
        self._analysis, self._session, self._call, self._route = analysis, session, call, route
        self._stock = route.kept
        self._cache, self._room = session.engine.cache, min(steps, MAX_RESERVED)
        self._cache.reuse_window_pages(route.kept is None or not route.kept.needs_all_keys)
        self.why_stock = None if isinstance(session.run_prompt, PromptRunner) else "its code must run for each token"
        self._padding: Padding = {}
        self._columns = self._first_length = 0  # of the prompt with its padding, and of its first row without

    @functools.cached_property
    def _forward(self) -> StockForward:
        return StockForward(self._call, self._analysis.guard.modules)

    @property
    def steps_to_last_position(self) -> int:
        positions = map(sum, zip(self._cache.lengths, self._cache.offsets, strict=True))
        return self._analysis.hard_max_length - max(positions)

    def begin(self, prompt: Tensor, starts: list[int], keeps_padding: bool) -> Tensor:
        prefill = functools.partial(self._session.prefill, steps=self._room, keeps_padding=keeps_padding)
        logits, self._padding = prefill_once_each(
            prefill, self._cache, prompt, starts, self._route.row_keys, self._room
        )
        self._mark_prompt(prompt.shape[1])
        return logits

    def begin_after_cache(self) -> Tensor | None:
        """Runs the new tokens as a chunk, after those in the caller's cache. Returns None if they are not plain."""
        (input_ids, *_, arguments), cache, stock = self._call.prepared, self._cache, self._stock
        if stock is None or not stock.columns:
            return None
        is_token = self._route.is_token
        (rows, columns), count = is_token.shape, is_token.shape[1] - stock.columns
        if count <= 0 or input_ids.shape[1] not in (count, columns) or not is_token[:, -count:].all():
            return None
        positions = text_positions(arguments.get("position_ids"), rows, count)
        if positions is None or not stock.holds_rows(rows, cache.device):
            return None
        check_length(max(positions) + count, self._analysis.hard_max_length)
        tokens = input_ids[:, -count:].to(cache.device, torch.int64).flatten()
        with torch.inference_mode(False):
            stock.load(cache, is_token[:, :-count], count + self._room)
            self._move_to(positions)
            try:
                logits = self._chunk_runner()(tokens, list(range(rows)), [count] * rows)
            except Refusal:
                return None
        self._mark_prompt(columns)
        return logits

    def begin_with_stock_prompt(self) -> Tensor:
        """Lets the model's own Python run the prompt, and takes over its cache if our steps can stand for its own."""
        logits = self._forward.prefill()
        self.why_stock = self.why_stock or self._why_not_loaded(self._route.is_token)
        if self.why_stock is None and not self._route.prepares:
            input_ids = self._call.prepared.input_ids
            input_ids = torch.cat((input_ids, input_ids.new_zeros((len(input_ids), 1))), 1)
            self.why_stock = self._follow(*self._inputs(input_ids))
        return logits

    def step(self, input_ids: Tensor) -> Tensor:
        """Returns the logits after the last of these tokens."""
        if self.why_stock is not None:
            return self._forward.step(self._forward.inputs(input_ids, self._forward.cache))
        prepared = self._inputs(input_ids) if self._route.prepares else None
        why_stock = MODEL_CHANGED if self._route.checks_model and not self._analysis.guard.is_current() else None
        if (why_stock := why_stock or (self._follow(*prepared) if prepared else None)) is None:
            return self._our_step(prepared[0]["input_ids"] if prepared else input_ids)
        (inputs, deferred), cache, self.why_stock = prepared or self._inputs(input_ids), self.stock_cache(), why_stock
        return self._forward.step(with_cache(inputs, cache) if cache_in(inputs) is deferred else inputs)

    def stock_cache(self, steps: int | None = None) -> Any:
        """Returns the cache as the stock loop would hold it after so many steps, or after all that have run."""
        if self.why_stock is not None:
            return self._forward.cache
        cache = self._cache
        if steps is not None and not (cache.history == 1 and (cache.tails or cache.states)):
            cache.rollback([max(self._steps_run - steps, 0)] * len(cache.lengths))
        if self._stock is None:
            self._stock = StockCache(DynamicCache(config=self._analysis.model.config), self._analysis.plans.layout)
        self._stock.store(cache, self._padding, self._columns + self._steps_run)
        return self._stock.stock

    @property
    def _steps_run(self) -> int:
        return self._cache.lengths[0] - self._first_length

    def _chunk_runner(self) -> ChunkRunner:
        prompts, analysis = self._session.run_prompt, self._analysis
        assert isinstance(prompts, PromptRunner)
        prompts.chunks = prompts.chunks or ChunkRunner(self._cache, analysis.plans.chunk, analysis.weight.shape[1])
        return prompts.chunks

    def _mark_prompt(self, columns: int) -> None:
        self._columns, self._first_length = columns, self._cache.lengths[0]

    def _move_to(self, positions: list[int]) -> None:
        self._cache.offsets[:] = [at - length for at, length in zip(positions, self._cache.lengths, strict=True)]

    def _our_step(self, input_ids: Tensor) -> Tensor:
        limit = self._analysis.hard_max_length
        check_length(limit + 1 - self.steps_to_last_position, limit)
        tokens = input_ids[:, -1].to(self._cache.device, torch.int64).contiguous()
        return run_step(self._session.engine, tokens, list(range(len(tokens))), None, self._room)

    def _why_not_loaded(self, is_token: Tensor) -> str | None:
        if not self._analysis.guard.is_current():
            return MODEL_CHANGED
        if self._forward.cache is None:
            return "its forward returned no cache"
        try:
            stock = StockCache(self._forward.cache, self._analysis.plans.layout)
        except Refusal as refusal:
            return str(refusal)
        if stock.columns != is_token.shape[1] or not stock.holds_rows(len(is_token), self._cache.device):
            return "its cache does not match its attention_mask"
        with torch.inference_mode(False):
            stock.load(self._cache, is_token, self._room)
        self._stock = stock
        self._mark_prompt(stock.columns)
        return None

    def _inputs(self, input_ids: Tensor) -> tuple[dict[str, Any], DeferredCache]:
        layers = len(self._analysis.plans.layout.sliding)
        deferred = DeferredCache(self._columns + self._steps_run, layers, self.stock_cache)
        return self._forward.inputs(input_ids, deferred), deferred

    def _follow(self, inputs: dict[str, Any], deferred: DeferredCache) -> str | None:
        """Gives our next step the positions of these inputs. Returns why it cannot stand for a forward on them."""
        is_token = self._route.is_token
        rows, tokens, mask = len(is_token), inputs.get("input_ids"), inputs.get("attention_mask")
        if cache_in(inputs) is not deferred or deferred.completed is not None or inputs.get("use_cache") is False:
            return "the model drops or reads its cache between steps"
        if (name := first_extra_input(self._analysis.model, inputs)) is not None:
            return f"each step is given {name}"
        expected = torch.cat((is_token, is_token.new_ones((rows, self._steps_run + 1))), 1)
        if not (expected.all() if mask is None else isinstance(mask, Tensor) and expected.equal(mask.cpu() != 0)):
            return "the model makes a mask of its own for each step"
        positions = text_positions(inputs.get("position_ids"), rows, 1)
        if positions is None or getattr(tokens, "shape", None) != (rows, 1):
            return "the model's steps take other positions or tokens than a text's"
        self._move_to(positions)
        return None
