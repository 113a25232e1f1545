"""The loop: a denoiser that predicts, and a solver's table."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.engines.denoise.hoisting import Hoisted, Table
from megawatt.engines.denoise.update import Row, update
from megawatt.engines.fusion.program import Program, Step, Value
from megawatt.engines.fusion.rules import fused
from megawatt.engines.fusion.station import Station
from megawatt.ops.precision import wide
from megawatt.runtime.graphs import Graph

Generators = torch.Generator | Sequence[torch.Generator] | None


class Schedule(NamedTuple):
    rows: Tensor  # a `Row` for each step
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

    def __init__(
        self,
        program: Program,
        like: Tensor,
        timesteps: Tensor,
        solves: bool,
        patterns: Container[str],
        precision: str | None,
    ) -> None:
        super().__init__(tuple, like, timesteps)
        self._stays_on_card = like.is_cuda and program.stays_on(like.device)
        self.hoisted, self.dtype = Hoisted(program, len(timesteps)), program.outputs[0].dtype
        main, row = fused(self.hoisted.main, patterns, precision), []
        # Noise is drawn before the replay, which only a model that draws too could tell.
        self.solves = solves and not any(step.is_random for step in main.steps)
        if self.solves:
            row = [Value(torch.Size([len(Row._fields)]), self.state.dtype, like.device, False)]
            outputs = [Value.like(main.inputs[0])]
            last = Step(partial(_update, self.state), (main.inputs[0], *row, *main.outputs), outputs=outputs)
            main = Program([*main.inputs, *row], [*main.steps, last], outputs)
        self.table = Table([*self.hoisted.by_step, *row], len(timesteps), like.device)
        self.fixed = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in self.hoisted.fixed]
        count = len(self.hoisted.by_step)
        self.program, self._given = main, list[Tensor]()
        self.inputs = [self.given, *self.table.current[:count], *self.fixed, *self.table.current[count:]]

    def capture(self) -> None:
        """Before its first use, and again whenever the weights have moved."""
        self.station = Station(self.program, self.inputs)
        self._opening: Graph | None = None

    def start(self, conditioning: Sequence[Tensor], rows: Tensor | None) -> None:
        """What is lifted out of the loop is a graph too, since issuing it can take as long as thirty steps."""
        self.station.take_turn()
        self.rows = rows
        given: list[Any] = [*conditioning, *[rows] * self.solves]
        if self._opening is None and self._stays_on_card:
            self._given, opening = [x.clone() for x in given], Graph(self.given.device)
            opening.run_and_capture(partial(self._open, self._given))
            self._opening = opening
        elif self._opening is None or self._opening.why_not is not None:
            self._open(given)
        else:
            for static, x in zip(self._given, given, strict=True):
                static.copy_(x)
            self._opening.replay()

    def _open(self, given: Sequence[Tensor]) -> None:
        count = len(given) - self.solves
        for static, x in zip(self.fixed, self.hoisted.fixed_for(given[:count]), strict=True):
            static.copy_(x)
        self.table.fill([*self.hoisted.columns_for(self.timesteps, given[:count]), *given[count:]])

    def predict(self, step: int) -> Sequence[Tensor]:
        self.table.turn_to(step)
        return self.station.run()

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


def _update(state: Tensor, given: Tensor, *rest: Tensor) -> Tensor:
    update(state, given, *rest)
    return given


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
