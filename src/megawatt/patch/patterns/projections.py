"""The linear layers of the modules that other patterns have taken. They have no pattern of their own."""

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from megawatt.nn.block import rate_of
from megawatt.nn.linear import Linear, is_worth_calling, project
from megawatt.ops.matmul.op import adapted_linear, projections
from megawatt.ops.mlp.reference import Pair
from megawatt.ops.precision import product_dtype
from megawatt.patch.base import ForwardPatch, Refusal, can_bypass, has_own_forward, is_plain, patch_of
from megawatt.patch.trace import modes


def is_linear(layer: Any) -> bool:
    """Or GPT-2's, whose weight is transposed."""
    kind = type(layer)
    return kind in (nn.Linear, Linear) or (kind.__name__, kind.__module__) == ("Conv1D", "transformers.pytorch_utils")


def is_adapted(layer: Any) -> bool:
    return (type(layer).__name__, type(layer).__module__) == ("Linear", "peft.tuners.lora.layer")


def parameters_of(layer: Any, x: Any) -> Pair | None:
    """Of a layer that `is_linear`, if our product can take them with `x`. If not, the layer's own error should show."""
    weight, bias = layer.weight, layer.bias
    if not (is_plain(x) and is_plain(weight) and x.ndim > 0 and (bias is None or is_plain(bias))):
        return None
    weight = weight if isinstance(layer, nn.Linear) else weight.t()
    fits = weight.device == x.device and product_dtype(weight) == product_dtype(x)
    return (weight, bias) if fits and (bias is None or product_dtype(bias) == product_dtype(x)) else None


def bypassed(layer: Any, x: Any) -> Pair | None:
    """The same, for use without calling the layer."""
    return parameters_of(layer, x) if is_linear(layer) and can_bypass(layer) else None


class ProjectionPatch(ForwardPatch):
    pattern = "projection"
    group: "SharedInputPatch | None" = None  # while its parent's forward runs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if not is_plain(weight := self.module.weight):
            self.note_fallback(f"its weight is a {type(weight).__name__} of {weight.dtype}: sharded, or quantised")
        if not (is_plain(x) and is_worth_calling("linear", x, self.precision)):
            return self.stock(*args, **kwargs)
        if self.group is not None and (made := self.group.output_of(self.module, x)) is not None:
            return made
        return self._alone(x)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._alone(args[0]) if self.precision and len(args) == 1 else self.stock(*args, **kwargs)

    def _alone(self, x: Tensor) -> Any:
        pair = parameters_of(self.module, x)
        return self.stock(x) if pair is None or pair[0].shape[1] != x.shape[-1] else project(x, *pair, self.precision)


class SharedInputPatch(ForwardPatch):
    """Runs the layers that its module calls on one variable, as q, k and v are, when the first of them is called.

    A wrong guess costs work and changes no result: an output is handed out only for the very tensor it was made from.
    """

    pattern = "shared input"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layers = (self.module._modules.get(name) for group in _groups_of(self.module) for name in group)
        patches: list[Any] = [
            patch for layer in layers if layer is not None and (patch := patch_of(layer, "projection"))
        ]
        self.made: dict[nn.Module, tuple[Tensor, Any, Tensor]] = {}
        for patch in patches:
            patch.group = self
        try:
            return self.stock(*args, **kwargs)
        finally:
            self.made = {}
            for patch in patches:
                patch.group = None

    def output_of(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        state = None if x.is_inference() else x._version, modes()
        if (made := self.made.pop(layer, None)) is not None:
            return made[2] if made[0] is x and made[1] == state else None
        groups = ([self.module._modules.get(name) for name in group] for group in _groups_of(self.module))
        pairs: dict[Any, Any] = {each: bypassed(each, x) for each in next(group for group in groups if layer in group)}
        pairs = {each: pair for each, pair in pairs.items() if pair is not None and pair[0].shape[1] == x.shape[-1]}
        if layer not in pairs or len(pairs) < 2:
            return None
        weights, biases = zip(*pairs.values(), strict=True)
        outputs = dict(zip(pairs, projections(x, weights, biases, self.precision), strict=True))
        self.made |= {each: (x, state, output) for each, output in outputs.items() if each is not layer}
        return outputs[layer]


def _groups_of(module: nn.Module) -> tuple[tuple[str, ...], ...]:
    return _sharing(type(module).forward)


@functools.cache
def _sharing(forward: Any) -> tuple[tuple[str, ...], ...]:
    """The groups of attributes that a forward calls as `self.name(variable)`, with the variable unchanged between."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"] if code else []
    readers: dict[Any, list[str]] = defaultdict(list)
    epochs: dict[Any, int] = defaultdict(int)
    for attribute, variable, call in zip(steps, steps[1:], steps[2:], strict=False):
        if attribute.opname.startswith("STORE_"):
            epochs[attribute.argval[0] if isinstance(attribute.argval, tuple) else attribute.argval] += 1
        loads = attribute.opname in ("LOAD_ATTR", "LOAD_METHOD") and variable.opname.startswith(
            ("LOAD_FAST", "LOAD_DEREF")
        )
        if loads and call.opname in ("PRECALL", "CALL") and call.arg == 1:
            readers[variable.argval, epochs[variable.argval]].append(attribute.argval)
    groups = [tuple(dict.fromkeys(names))[:3] for names in readers.values()]
    # A layer that is called in two branches may have other company in each.
    once = [tuple(name for name in group if sum(name in other for other in set(groups)) == 1) for group in set(groups)]
    return tuple(group for group in once if len(group) > 1)


class AdapterPatch(ForwardPatch):
    """A layer of PEFT with one plain LoRA adapter in use."""

    pattern = "adapter"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.module
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if (
            not (is_plain(x) and is_worth_calling("linear", x, self.precision))
            or layer.disable_adapters
            or layer.merged
        ):
            return self.stock(*args, **kwargs)
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        if len(names) != 1 or names[0] in layer.lora_variant or (base := bypassed(layer.base_layer, x)) is None:
            return self.stock(x)
        down, up, dropout = layer.lora_A[names[0]], layer.lora_B[names[0]], layer.lora_dropout[names[0]]
        scale = layer.scaling[names[0]]
        known = type(dropout) in (nn.Identity, nn.Dropout) and can_bypass(dropout) and isinstance(scale, int | float)
        if not (known and _is_bare(down, x) and _is_bare(up, x) and down.weight.dtype == up.weight.dtype):
            return self.stock(x)
        rate = rate_of(dropout) if type(dropout) is nn.Dropout else 0.0
        return adapted_linear(x, *base, (down.weight, up.weight, float(scale)), rate, self.precision)


def _is_bare(layer: Any, x: Tensor) -> bool:
    if not (type(layer) is nn.Linear and layer.bias is None and is_plain(layer.weight) and can_bypass(layer)):
        return False
    dtype = product_dtype(layer.weight)
    return layer.weight.device == x.device and (dtype == product_dtype(x) or dtype.itemsize == 4)


HELPERS = (SharedInputPatch.pattern, AdapterPatch.pattern, ProjectionPatch.pattern)


def strangers_in(owner: nn.Module) -> Iterator[Refusal]:
    """Linear layers of other classes, as quantised ones are."""
    for child in owner.children():
        layer: Any = child.base_layer if is_adapted(child) else child
        if hasattr(layer, "in_features") and not is_linear(layer):
            yield Refusal(layer, ProjectionPatch.pattern, f"it is a {type(layer).__name__}, so its own forward runs")


def helpers_for(owner: nn.Module) -> Iterator[tuple[nn.Module, type[ForwardPatch]]]:
    children = [child for child in owner.children() if not has_own_forward(child)]
    adapted: list[Any] = list(filter(is_adapted, children))
    yield from ((layer, AdapterPatch) for layer in adapted)
    layers = itertools.chain(children, (layer.base_layer for layer in adapted))
    yield from ((layer, ProjectionPatch) for layer in layers if is_linear(layer) and not has_own_forward(layer))
    shares = any(sum(is_linear(owner._modules.get(name)) for name in group) > 1 for group in _groups_of(owner))
    if shares and patch_of(owner, "mlp") is None and not has_own_forward(owner):
        yield owner, SharedInputPatch
