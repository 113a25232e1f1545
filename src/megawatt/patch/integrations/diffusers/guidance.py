"""Calls a denoiser as a pipeline would, for one prediction or for the two of guidance."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.patch.integrations.diffusers.patterns import is_diffusers
from megawatt.runtime.private import pytree


@dataclass
class Predicting:
    model: nn.Module
    keeps_variance: bool  # the scheduler wants the channels in which some models predict it

    def __call__(self, x: Tensor, t: Tensor, conditioning: Any, unconditional: Any, named: Any) -> list[Tensor]:
        """The conditional prediction, then any other. They share a batch if each tensor has a row for each sample."""
        if unconditional is None:
            return [self._predict(x, t, conditioning, named)]
        (ours, tree), (others, other_tree) = pytree.tree_flatten(conditioning), pytree.tree_flatten(unconditional)
        pairs = [*zip(others, ours, strict=False), *((leaf, leaf) for leaf in pytree.tree_leaves(named))]
        if tree != other_tree or not all(_can_join(*pair, len(x)) for pair in pairs):
            return [self._predict(x, t, each, named) for each in (conditioning, unconditional)]
        joined = [torch.cat(pair) if isinstance(pair[0], Tensor) else pair[0] for pair in pairs[: len(ours)]]
        doubled = pytree.tree_map_only(Tensor, lambda leaf: torch.cat((leaf, leaf)), named)
        return list(self._predict(torch.cat((x, x)), t, pytree.tree_unflatten(joined, tree), doubled).chunk(2))[::-1]

    def _predict(self, x: Tensor, t: Tensor, conditioning: Any, named: Any) -> Tensor:
        # The Transformers of diffusers want a timestep for each sample, and its U-Nets take that too.
        output = self.model(
            x, t.expand(len(x)) if is_diffusers(self.model, "ModelMixin") else t, *conditioning, **named
        )
        prediction = next(iter(pytree.tree_leaves(output)), None)
        if not isinstance(prediction, Tensor):
            raise TypeError(
                f"the model must return a tensor, or have one first in its output, got {type(output).__name__}"
            )
        if x.ndim > 1 and prediction.shape == (len(x), 2 * x.shape[1], *x.shape[2:]):
            return prediction if self.keeps_variance else prediction[:, : x.shape[1]]
        if prediction.shape != x.shape:
            raise ValueError(
                f"the model must predict the shape of the sample, {list(x.shape)}, got {list(prediction.shape)}"
            )
        return prediction


def _can_join(first: Any, second: Any, batch: int) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first is second
    return first.shape[:1] == (batch,) and (first.shape, first.dtype, first.device) == (
        second.shape,
        second.dtype,
        second.device,
    )
