"""The decode engine that runs the model's own forward on our ops, as one CUDA graph for each step."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from megawatt.engines.decode.cache import PAGE_TOKENS, DecodeCache
from megawatt.engines.decode.views import ForwardPlan, StepColumns, StepView
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.launch_modes import will_be_replayed
from megawatt.runtime.replay.static_graph import StaticGraph

_MIN_PAGES = 4  # of a row, in a graph


def pages_for(length: int) -> int:
    """Returns how many pages of each row a step's graph can read. It doubles, so that few graphs serve all lengths."""
    return max(next_power_of_two(ceil_div(length, PAGE_TOKENS)), _MIN_PAGES)


class GraphEngine:
    """`plan_for` takes the number of columns and the most keys that one may have."""

    is_healthy = True

    def __init__(self, cache: DecodeCache, plan_for: Callable[[int, int], ForwardPlan]) -> None:
        self.cache, self._plan_for = cache, plan_for
        self.plan = plan_for(len(cache.lengths), _MIN_PAGES * PAGE_TOKENS)
        self.graph: StaticGraph | None = None  # of the last step
        self._steps: dict[tuple[int, int, bool, bool], _StaticStep] = {}
        self._version = cache.version

    def check(self) -> None:
        pass

    def step(self, tokens: Tensor, rows: Sequence[int], running: Tensor | None) -> Tensor:
        cache, rows = self.cache, list(rows)
        if self._version != cache.version:
            self._steps, self.graph, self._version = {}, None, cache.version
        positions = [cache.lengths[row] for row in rows]
        longest = max(positions) + 1
        pages, in_order = pages_for(longest), rows == list(range(len(rows)))
        if (step := self._steps.get(key := (len(rows), pages, in_order, self.plan.regime(longest)))) is None:
            view_of = partial(StepView, cache, pages=pages, in_order=in_order, longest=longest)
            step = self._steps[key] = _StaticStep(self._plan_for(len(rows), pages * PAGE_TOKENS), view_of, tokens)
        self.graph = step.graph
        return step(tokens, [rows, positions], running)


class _StaticStep:
    """A step's graph and its inputs. The graph advances the positions, so the host sends them only after a jump."""

    def __init__(self, plan: ForwardPlan, view_of: Callable[[StepColumns], StepView], like: Tensor) -> None:
        self._tokens, self._places = torch.empty_like(like), like.new_empty((2, len(like)))
        self._running = torch.ones_like(like, dtype=torch.int32)
        self._next_places: list[list[int]] = []
        self._all_run = True
        columns = StepColumns(self._places[0], self._places[1], self._running)
        # The function must not refer to this object, or a cycle would keep the cache's memory after an error.
        run = partial(_run_step, plan, view_of, columns, self._tokens[:, None])
        self.graph = StaticGraph(run, (), like.device, plan.why_no_graph)

    def __call__(self, tokens: Tensor, places: list[list[int]], running: Tensor | None) -> Tensor:
        self._tokens.copy_(tokens)
        if places != self._next_places:
            self._places.copy_(torch.tensor(places, device="cpu"), non_blocking=True)
        if running is not None:
            self._running.copy_(running)
        elif not self._all_run:
            self._running.fill_(1)
        self._all_run, self._next_places = running is None, []
        logits: Tensor = self.graph()
        self._next_places = [places[0], [position + 1 for position in places[1]]]
        return logits


def _run_step(
    plan: ForwardPlan, view_of: Callable[[StepColumns], StepView], columns: StepColumns, tokens: Tensor
) -> Tensor:
    view = view_of(columns)
    with will_be_replayed.set_to(True):  # the same kernels with a graph and without, so that results repeat
        logits = plan.run(view, tokens)
    view.commit()
    return logits
