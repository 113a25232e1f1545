"""Runs what follows a layer's attention over tiles of its tokens, so that an MLP's activations never exist whole."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.graph.locality import TokenAxes
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.ir import Program, upstream
from megawatt.runtime.modes import RandomState, autocast_as_now

MAX_UNTILED = 1 << 27  # elements of the widest activation; a tile has at most half as many


class _Tail(NamedTuple):
    """The tiled part of one call. `run(*weights, *tokens)` takes a tile of each tensor of tokens."""

    run: Callable[..., Tensor]
    weights: Sequence[Tensor]
    tile: int  # along the length


class TiledProgram:
    """A program that is cut after its last attention or recurrence. Its backward runs each tile's forward again."""

    def __init__(self, program: Program, axes: TokenAxes) -> None:
        first, self._axes, self._out = program.inputs[0], axes, program.outputs[0]
        before = upstream(node for node in program.nodes if node.kind in ("attention", "recurrent"))
        after = {x for x in program.nodes if (x.args[0] if x.kind == "item" else x) not in before}
        live = dict.fromkeys(x for node in program.nodes if node in after for x in node.reads if x not in after)
        # Whatever else the tail reads, as a seed, each tile makes anew.
        tokens = [x for x in live if x.is_tensor and x.shape[:2] == first.shape[:2]]
        self._sizes = len(program.inputs) - axes.num_sizes
        tail = program.between([*program.inputs[self._sizes :], *tokens], [self._out])
        self.can_run = all(x in (*tail.held, *tail.inputs) for node in tail.nodes for x in node.reads if x.is_input)
        if self.can_run:
            self._head, self._tail = program.between(program.inputs, tokens).compile(), tail.compile()

    def __call__(self, held: Sequence[Tensor], inputs: Sequence[Any]) -> tuple[Tensor]:
        whole_sizes = inputs[self._sizes :]  # `run` lives until the backward, and must not hold an offloaded input

        def run(*tensors: Tensor) -> Tensor:
            sizes = self._axes.sizes(whole_sizes, *tensors[-1].shape[:2])
            out: Tensor = self._tail(*tensors[: len(held)], *sizes, *tensors[len(held) :])[0]
            return out

        batch, length, _ = inputs[0].shape
        tiles = ceil_div(2 * batch * length * self._axes.widest, MAX_UNTILED)
        tail, tokens = _Tail(run, held, ceil_div(length, tiles)), self._head(*held, *inputs)
        out = inputs[0].new_empty((batch, length, *self._out.shape[2:]), dtype=self._out.dtype)
        # A checkpoint stops recomputing once all is saved, and so skips the tiles if they come after that.
        result = _Tiles.apply(tail, [out], *held, *tokens)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            for target, *parts in _tiles_of([out, *tokens], tail.tile):
                target.copy_(run(*held, *parts))
        return (result,)


class _Tiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tail: _Tail, out: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors[len(tail.weights) :])
        ctx.tail, ctx.random, ctx.autocast = tail, RandomState(out[0].device), autocast_as_now(out[0].device)
        return out[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (run, weights, tile), tokens, needs = ctx.tail, ctx.saved_tensors, ctx.needs_input_grad[2:]
        totals: list[Any] = [
            None if not wanted else torch.zeros_like(x, dtype=torch.float32 if at < len(weights) else None)
            for at, (x, wanted) in enumerate(zip((*weights, *tokens), needs, strict=True))
        ]
        with ctx.random.restored():
            for start in range(0, grad.shape[1], tile):
                span = slice(None), slice(start, start + tile)
                given = (*weights, *(x[span] for x in tokens))
                aliases = [x.detach().requires_grad_(wanted) for x, wanted in zip(given, needs, strict=True)]
                with torch.enable_grad(), ctx.autocast():
                    out = run(*aliases)
                wanted = [at for at, x in enumerate(aliases) if x.requires_grad]
                found = torch.autograd.grad(out, [aliases[at] for at in wanted], grad[span], allow_unused=True)
                for at, part in zip(wanted, found, strict=True):
                    if part is None:
                        totals[at] = None
                    else:
                        (totals[at] if at < len(weights) else totals[at][span]).add_(part)
        return None, None, *totals


def _tiles_of(tensors: Sequence[Tensor], tile: int) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(x.split(tile, 1) for x in tensors), strict=True)
