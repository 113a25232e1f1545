"""The decode engine that runs the model's own forward on our ops, as one CUDA graph for each step."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from megawatt.engines.decode.cache import PAGE_TOKENS, DecodeCache
from megawatt.engines.decode.columns import MAX_POSITIONS, Places, step_in_parts
from megawatt.engines.decode.views import ForwardPlan, StepColumns, StepView
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.launch_modes import will_be_replayed
from megawatt.runtime.replay.static_graph import StaticGraph

_MIN_PAGES = 4  # of a row, in a graph
_POSITION_COST, _RECURRENT_POSITION_COST = 0.03, 0.08  # measured on an H200


def pages_for(length: int) -> int:
    """Returns how many pages of each row a step's graph can read. It doubles, so that few graphs serve all lengths."""
    return max(next_power_of_two(ceil_div(length, PAGE_TOKENS)), _MIN_PAGES)


class GraphEngine:
    """Runs each step as a CUDA graph. `plan_for` takes the number of columns and their maximum number of keys."""

    is_healthy = True

    def __init__(self, cache: DecodeCache, plan_for: Callable[[int, int], ForwardPlan]) -> None:
        self.cache, self._plan_for = cache, plan_for
        self.plan = plan_for(len(cache.lengths), _MIN_PAGES * PAGE_TOKENS)
        self.graph: StaticGraph | None = None  # of the last step
        self._steps: dict[tuple[int, ...], _StaticStep] = {}
        self._version = cache.version

    @property
    def position_cost(self) -> float:
        """Returns about what one more position of a row adds to a step, in plain steps."""
        if not self._is_recurrent:
            return _POSITION_COST
        return _RECURRENT_POSITION_COST if self.plan.chains_states else 1.0

    @property
    def _is_recurrent(self) -> bool:
        return bool(self.cache.tails or self.cache.states)

    def check(self) -> None:
        pass

    def step(self, tokens: Tensor, rows: Sequence[int], running: Tensor | None) -> Tensor:
        places = Places.of(self.cache, rows)
        # Attention appends all columns before it reads, so a row's columns see each other. A state needs more.
        if self._is_recurrent and places.repeats_a_row:
            return step_in_parts(self._draft_step, MAX_POSITIONS, tokens, places, running)
        return self._step(tokens, places, running)

    def _draft_step(self, tokens: Tensor, places: Places, running: Tensor | None) -> Tensor:
        if self._plan_for(len(tokens), pages_for(places.slots[-1] + 1) * PAGE_TOKENS).chains_states:
            return self._step(tokens, places, running, is_draft=True)
        return step_in_parts(self._step, 1, tokens, places, running)

    def _step(self, tokens: Tensor, places: Places, running: Tensor | None, is_draft: bool = False) -> Tensor:
        cache, (rows, slots, positions) = self.cache, places
        if self._version != cache.version:
            self._steps, self.graph, self._version = {}, None, cache.version
        longest, has_offsets = max(positions) + 1, positions != slots
        pages, in_order = pages_for(max(slots) + 1), rows == list(range(len(rows)))
        key = len(rows), pages, in_order, has_offsets, is_draft, self.plan.regime(longest)
        if (step := self._steps.get(key)) is None:
            view_of = partial(StepView, cache, pages=pages, in_order=in_order, longest=longest, is_draft=is_draft)
            plan = self._plan_for(len(rows), pages * PAGE_TOKENS)
            step = self._steps[key] = _StaticStep(plan, view_of, tokens, has_offsets)
        self.graph = step.graph
        return step(tokens, [rows, slots, [cache.offsets[row] for row in rows]], running)


class _StaticStep:
    """A step's graph and its inputs. The graph advances the slots, so the host sends them only after a jump."""

    def __init__(
        self, plan: ForwardPlan, view_of: Callable[[StepColumns], StepView], like: Tensor, has_offsets: bool
    ) -> None:
        self._tokens, self._places = torch.empty_like(like), like.new_empty((3, len(like)))
        self._running = torch.ones_like(like, dtype=torch.int32)
        self._next_places: list[list[int]] = []
        self._all_run = True
        columns = StepColumns(self._places[0], self._places[1], self._running, self._places[2] if has_offsets else None)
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
        self._next_places = [places[0], [slot + 1 for slot in places[1]], places[2]]
        return logits


def _run_step(
    plan: ForwardPlan, view_of: Callable[[StepColumns], StepView], columns: StepColumns, tokens: Tensor
) -> Tensor:
    view = view_of(columns)
    with will_be_replayed.set_to(True):  # the same kernels with a graph and without, so that results repeat
        logits = plan.run(view, tokens)
    view.commit()
    return logits
