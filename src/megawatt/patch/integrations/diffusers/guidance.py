"""Calls a denoiser as a pipeline would, for one prediction or for the two of classifier-free guidance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.patch.integrations.diffusers.patterns import is_diffusers
from megawatt.runtime.private import pytree


@dataclass
class GuidedModel:
    model: nn.Module
    keeps_variance: bool  # the scheduler wants the channels in which some models predict it

    def __call__(
        self,
        x: Tensor,
        t: Tensor,
        conditioning: Sequence[Any],
        unconditional: Sequence[Any] | None,
        named: dict[str, Any],
    ) -> list[Tensor]:
        """Returns the conditional prediction, then the unconditional one if there is guidance.

        The two run as one batch if each tensor has a row for each sample.
        """
        if unconditional is None:
            return [self._predict(x, t, conditioning, named)]
        leaves, tree = pytree.tree_flatten(conditioning)
        other_leaves, other_tree = pytree.tree_flatten(unconditional)
        pairs = [*zip(other_leaves, leaves, strict=False), *((leaf, leaf) for leaf in pytree.tree_leaves(named))]
        if tree != other_tree or not all(_can_batch(*pair, len(x)) for pair in pairs):
            return [self._predict(x, t, each, named) for each in (conditioning, unconditional)]
        batched = [torch.cat(pair) if isinstance(pair[0], Tensor) else pair[0] for pair in pairs[: len(leaves)]]
        doubled = pytree.tree_map_only(Tensor, lambda leaf: torch.cat((leaf, leaf)), named)
        return list(self._predict(torch.cat((x, x)), t, pytree.tree_unflatten(batched, tree), doubled).chunk(2))[::-1]

    def _predict(self, x: Tensor, t: Tensor, conditioning: Sequence[Any], named: dict[str, Any]) -> Tensor:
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


def _can_batch(first: object, second: object, batch: int) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first is second
    alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
    return alike and first.shape[:1] == (batch,)
