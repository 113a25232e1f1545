"""Counts the matmul weights of a model that run on our kernels, and says why each of the others does not."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from megawatt.patch.base import Patch, is_plain, patch_of, peek_record, why_a_part_must_be_called, why_not_bypassed
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.layers import (
    is_adapted,
    is_compressed,
    is_linear,
    is_parameter_wrapper,
    why_adapter_is_stock,
    widths_of,
)
from megawatt.patch.integrations.quantized import is_library_layer, why_layer_is_stock
from megawatt.patch.integrations.quantized.compressed.formats import values_of
from megawatt.patch.integrations.sharding import ONE_BY_ONE, ZERO_3, gatherer_of

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class WeightAccount(NamedTuple):
    ours: int  # elements
    total: int
    stock: dict[str, str]  # module path to reason
    notable: dict[str, str]  # those of them that are more than a plain layer which no pattern covers


def account_for(root: nn.Module) -> WeightAccount:
    sizes: dict[int, tuple[int, bool]] = {}  # by id, since weights may be tied
    outside, notable = dict[str, str](), dict[str, str]()

    def visit(module: nn.Module, path: str, is_ours: bool, around: Sequence[Patch], is_explained: bool) -> None:
        owners, is_traced = _owners_of(module), any(isinstance(patch, FusedPatch) for patch in around)
        reason = None if is_explained else _why_stock(module, is_traced)
        if around and gatherer_of(module) != ZERO_3 and (state := why_not_bypassed(module)) is not None:
            notable[path] = f"{state}: the modules around it run their own code on every call"
        if reason is not None:
            notable[path], is_ours, is_explained = reason, False, True
        elif not is_explained and any(patch.why_never is None for patch in owners):
            is_ours = is_ours or why_a_part_must_be_called(module) is None
        weights = _weights_of(module)
        sizes.update({id(x): (_size_of(module, x), is_ours) for x in weights})
        if weights and not (is_ours or is_explained):
            outside[path] = "it lies outside every fused part"
        for name, child in module.named_children():
            visit(child, f"{path}.{name}" if path else name, is_ours, [*around, *owners], is_explained)

    visit(root, "", False, (), False)
    ours, total = sum(size for size, is_ours in sizes.values() if is_ours), sum(size for size, _ in sizes.values())
    return WeightAccount(ours, total, outside | notable, notable)


def _owners_of(module: nn.Module) -> list[Patch]:
    """Returns the patches that take the module's layers. The attention pattern of transformers has only the core."""
    patches: Mapping[str, Patch] = getattr(peek_record(module), "patches", {})
    return [patch for name, patch in patches.items() if name in ("head", "fp8") or _takes_layers(patch)]


def _takes_layers(patch: Patch) -> bool:
    if isinstance(patch, FusedPatch):
        return patch.pattern != "norm"
    return isinstance(patch.module, nn.MultiheadAttention | nn.TransformerEncoderLayer)


def _why_stock(module: nn.Module, is_traced: bool) -> str | None:
    if (library := gatherer_of(module)) is not None:
        return f"sharded: {ONE_BY_ONE}" if library == ZERO_3 and _weights_of(module) else None
    names, kind = set(module._parameters) | set(module._modules), type(module).__name__
    if any(x.ndim == 3 for x in _weights_of(module)) and not isinstance(module, _CONVOLUTIONS):
        return None if patch_of(module, "experts") else "experts: no fused kernel takes them"
    experts = module._modules.get("experts")
    if experts is not None and not is_parameter_wrapper(experts) and any(map(widths_of, experts.modules())):
        return "experts: no fused kernel takes them as a whole"
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) or names & {"A_log", "dt_bias", "time_decay", "recurrent_param"}:
        return None if patch_of(module, "recurrent") else "recurrent: no fused kernel takes such a layer"
    if is_parameter_wrapper(module) and patch_of(module.get_base_layer(), "experts"):  # type: ignore[operator]
        return None
    if is_adapted(module):
        base: Any = module.base_layer
        if is_library_layer(base) and (reason := _why_stock(base, is_traced)) is not None:
            return reason  # the adapter is fused only into a GEMM of ours
        return (reason := why_adapter_is_stock(module)) and f"adapter: {reason}"
    if is_library_layer(module):
        reason = why_layer_is_stock(module) if is_traced else "no traced module holds it, so its own forward runs"
        return reason and f"quantised: {reason}"
    if widths_of(module) and is_compressed(module):
        return "quantised: compressed-tensors has expanded it, or is yet to compress it, so its own forward runs"
    if widths_of(module) and not is_linear(module) and type(module).forward is not nn.Linear.forward:
        is_quantised = not all(map(is_plain, _weights_of(module))) or not _weights_of(module)
        return f"{'quantised: ' * is_quantised}it is a {kind}, so its own forward runs"
    if is_linear(module) and not is_plain(module.weight) and type(module.weight).__name__ != "DTensor":
        return f"quantised: its weight is a {type(module.weight).__name__} of {module.weight.dtype}"
    return None


def _weights_of(module: nn.Module) -> list[Tensor]:
    """Returns the module's own matmul weights. Tables of embeddings or positions are not among them."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return []
    if widths_of(module) and is_compressed(module):  # whose scales and zero points are named as weights are
        return [values_of(module)]
    own = (*module.named_parameters(recurse=False), *(module.named_buffers(recurse=False) if widths_of(module) else ()))
    return [
        x
        for name, x in own
        if x.ndim >= 2 and x.shape[0] > 1 and ("weight" in name or "proj" in name or name.startswith("w"))
    ]


def _size_of(module: nn.Module, weight: Tensor) -> int:
    """Returns the number of logical elements in a weight, which may be packed if it is quantised."""
    widths = widths_of(module)
    return math.prod(widths) if widths and not is_plain(weight) else weight.numel()
