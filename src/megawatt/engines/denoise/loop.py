"""The loop: a denoiser that predicts, and a solver's table."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.engines.denoise.hoisting import Hoisted, TimestepTable
from megawatt.engines.denoise.update import StepCoefficients, update
from megawatt.graph.rewriter import Options
from megawatt.graph.rules import fused
from megawatt.graph.runner import Runner
from megawatt.graph.trace import Trace
from megawatt.ops.precision import wide
from megawatt.runtime.ir import Program
from megawatt.runtime.replay.static_graph import StaticGraph

Generators = torch.Generator | Sequence[torch.Generator] | None


class Schedule(NamedTuple):
    rows: Tensor  # a `StepCoefficients` for each step
    start_scale: float  # of the first noise
    input_scale: float  # for the first step
    draws: Sequence[bool]  # whether each step takes noise from the generator
    noise_dtype: torch.dtype | None  # None for the prediction's own


class Denoiser:
    """Calls `function(sample, timestep, *conditioning)`, which gives the conditional prediction, then any other."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], like: Tensor, timesteps: Tensor) -> None:
        self.function, self.timesteps = function, timesteps
        self.given = like.new_zeros(like.shape)
        self.state = like.new_empty((4, *like.shape), dtype=wide(like.dtype))

    def start(self, conditioning: Sequence[Tensor], rows: Tensor | None) -> None:
        self.conditioning, self.rows = conditioning, rows

    def predict(self, step: int) -> Sequence[Tensor]:
        """From `given`. The next prediction may overwrite them."""
        return self.function(self.given, self.timesteps[step], *self.conditioning)

    def advance(self, step: int, draw: Callable[[torch.dtype], None]) -> None:
        assert self.rows is not None
        predictions = self.predict(step)
        draw(predictions[0].dtype)
        update(self.state, self.given, self.rows[step], *predictions)


class CapturedDenoiser(Denoiser):
    """A step is one replay of a graph, after a copy of its row."""

    def __init__(self, trace: Trace, like: Tensor, timesteps: Tensor, solves: bool, options: Options) -> None:
        super().__init__(tuple, like, timesteps)
        self.trace, self.dtype, self._place = trace, trace.program.outputs[0].dtype, None
        self.hoisted = Hoisted(trace.program, len(timesteps))
        (main, _), row = fused(self.hoisted.main, options), []
        # Noise is drawn before the replay, which only a model that draws too could tell.
        self.solves = solves and not any(node.is_random for node in main.nodes)
        if self.solves:
            graph: Any = main.inputs[0].graph
            row = [graph.input(self.state.new_empty(len(StepCoefficients._fields)))]
            last = graph.call(partial(update, self.state), (main.inputs[0], *row, *main.outputs))
            main = Program(main.held, [*main.inputs, *row], [*main.nodes, last.note(is_effect=True, is_eager=True)], [])
        self.table = TimestepTable([*self.hoisted.by_step, *row], len(timesteps), like.device)
        self.fixed = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in self.hoisted.fixed]
        self.program, self._runner, count = main, Runner(main, forks=True), len(self.hoisted.by_step)
        self.inputs = [self.given, *self.table.current[:count], *self.fixed, *self.table.current[count:]]

    def use(self, held: Sequence[Tensor], place: Any) -> None:
        """Captures anew if the weights are not where the graphs expect them."""
        if place != self._place:
            self._held, self._place, self._why_never = held, place, self.trace.why_no_graph(self.given.device)
            self.step = StaticGraph(partial(self._runner, held), self.inputs, self.given.device, self._why_never)
            self._opening: StaticGraph | None = None

    def start(self, conditioning: Sequence[Tensor], rows: Tensor | None) -> None:
        """What is lifted out of the loop is a graph too, since issuing it can take as long as thirty steps."""
        self.step.follow_last_call()
        self.rows = rows
        given: list[Any] = [*conditioning, *[rows] * self.solves]
        if self._opening is None:
            opening = partial(
                _open, self.hoisted, self._held, self.timesteps, self.fixed, self.table, len(conditioning)
            )
            self._opening = StaticGraph(opening, [x.clone() for x in given], self.given.device, self._why_never)
        self._opening(*given)

    def predict(self, step: int) -> Sequence[Tensor]:
        self.table.turn_to(step)
        predictions: Sequence[Tensor] = self.step()
        return predictions

    def advance(self, step: int, draw: Callable[[torch.dtype], None]) -> None:
        if not self.solves:
            return super().advance(step, draw)
        draw(self.dtype)
        self.predict(step)
        return None


def denoise(
    denoiser: Denoiser,
    schedule: Schedule,
    noise: Tensor,
    conditioning: Sequence[Tensor],
    guidance: float,
    generator: Generators,
) -> Tensor:
    state, rows = denoiser.state, schedule.rows.to(denoiser.state, copy=True)
    rows[:, 0].fill_(guidance)
    denoiser.start(conditioning, rows)
    state.zero_()[0].copy_(noise).mul_(schedule.start_scale)
    denoiser.given.copy_(state[0] * schedule.input_scale)
    drawn = state[3]

    def draw(dtype: torch.dtype) -> None:
        _draw(drawn, schedule.noise_dtype or dtype, generator)

    for step, draws in enumerate(schedule.draws):
        denoiser.advance(step, draw if draws else lambda _: None)
    return state[0].to(noise.dtype, copy=True)


def _open(
    hoisted: Hoisted, held: Any, timesteps: Tensor, fixed: Any, table: TimestepTable, count: int, *given: Tensor
) -> None:
    """`given` has `count` tensors of conditioning, and then any rows of the solver."""
    for static, x in zip(fixed, hoisted.fixed_for(held, given[:count]), strict=True):
        static.copy_(x)
    table.fill([*hoisted.columns_for(held, timesteps, given[:count]), *given[count:]])


def _draw(out: Tensor, dtype: torch.dtype, generator: Generators) -> None:
    """As diffusers does: on the generator's device, and given several, a sample from each."""
    if isinstance(generator, Sequence):
        for sample, each in zip(out.split(1), generator, strict=True):
            _draw(sample, dtype, each)
    elif out.dtype == dtype and (generator is None or generator.device.type == out.device.type):
        out.normal_(generator=generator)
    else:
        device = out.device if generator is None or generator.device.type == out.device.type else generator.device
        pinned = device.type == "cpu" and out.is_cuda  # so that the copy does not wait for the card
        drawn = torch.empty(out.shape, dtype=dtype, device=device, pin_memory=pinned).normal_(generator=generator)
        out.copy_(drawn.to(out.device, non_blocking=True))
