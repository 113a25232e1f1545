"""Runs prompts into a cache. A short one is host-bound, so it is padded to a bucket and replayed as a CUDA graph."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.engines.decode.buckets import TOKEN_BUCKETS, BucketRunner
from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.chunks import ChunkRunner
from megawatt.engines.decode.views import ForwardPlan, PromptView
from megawatt.runtime.launch_modes import will_be_replayed

_MAX_GRAPHS = 8

Padding = dict[int, tuple[Tensor, Tensor]]  # by layer, the keys and values of the columns that hold any padding


class PromptRunner(BucketRunner):
    """Runs prompts into empty rows of a cache. `plan_for` takes the number of rows and their length."""

    def __init__(self, cache: DecodeCache, plan_for: Callable[[int, int], ForwardPlan], width: int) -> None:
        super().__init__(cache, width, _MAX_GRAPHS)
        self._plan_for = plan_for
        self.chunks: ChunkRunner | None = None  # for prompts that continue a row

    def __call__(self, prompt: Tensor, starts: list[int], room: int, keeps_padding: bool) -> tuple[Tensor, Padding]:
        """Begins the first rows, with room for more tokens. Returns the last logits, which the next call may reuse."""
        cache, (rows, given) = self.cache, prompt.shape
        plan, length = self.plan_and_length(rows, given)
        longest, extra = given - min(starts), length - given
        cache.begin({row: given - start for row, start in enumerate(starts)}, room)
        self._drop_stale_graphs()
        tokens = F.pad(prompt, (extra, 0)) if extra else prompt
        on_host = torch.tensor([start + extra for start in starts], device="cpu")
        inputs, key = (tokens, on_host.to(cache.device, non_blocking=True)), (rows, length, plan.regime(longest))
        is_short = plan.why_no_graph is None and rows * length <= self._max_tokens
        kept = slice(extra, extra + max(starts)) if keeps_padding and any(starts) else slice(0)
        run = partial(_run_prompt, plan, cache, longest, is_short, kept)
        # The first prompt of a bucket runs the same kernels as its graph will, so that results repeat.
        if is_short and key in self._seen and not kept.stop:
            return self._graph_for(key, run, inputs)(*inputs)  # type: ignore[no-any-return]
        result = run(*inputs)
        if is_short:
            self._seen.add(key)
        return result

    def plan_and_length(self, rows: int, given: int) -> tuple[ForwardPlan, int]:
        bucket = next((each for each in TOKEN_BUCKETS if given <= each <= self._max_tokens // rows), None)
        if bucket is not None and (plan := self._plan_for(rows, bucket)).ignores_padding and not plan.why_no_graph:
            return plan, bucket
        return self._plan_for(rows, given), given


def _run_prompt(
    plan: ForwardPlan, cache: DecodeCache, longest: int, is_short: bool, kept: slice, tokens: Tensor, starts: Tensor
) -> tuple[Tensor, Padding]:
    view = PromptView(cache, starts, tokens.shape[1], longest)
    view.kept_padding = kept
    with will_be_replayed.set_to(is_short):
        return plan.run(view, tokens), view.padding
