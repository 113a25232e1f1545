"""The pattern for RMSNorm, LayerNorm and GroupNorm modules, whatever their class."""

from torch import nn

from megawatt.patch.base import Findings, Patch, each_module, require_class_forward
from megawatt.patch.fused import FusedPatch, Prover
from megawatt.runtime.refusal import Refusal


def find(root: nn.Module) -> Findings:
    prover = Prover()

    def match(module: nn.Module) -> Patch | None:
        is_grouped = type(module).forward is nn.GroupNorm.forward
        if not (is_grouped or looks_like_norm(module)):
            return None
        require_class_forward(module)
        if is_grouped:
            return FusedPatch(module, "norm", 1)
        patch = FusedPatch(module, "norm")
        # A gated norm is judged when it is called, with its gate.
        if "gate" not in patch.parameters and not prover.fuses(patch, _width_of(module)):
            raise Refusal("its forward is neither RMSNorm nor LayerNorm")
        return patch

    return each_module(root, "norm", match)


def looks_like_norm(module: nn.Module) -> bool:
    has_eps = any("eps" in name and isinstance(value, float | None) for name, value in vars(module).items())
    if module._modules or module._buffers or isinstance(module, nn.GroupNorm):
        return False
    if not (has_eps or "normalized_shape" in vars(module)):
        return False
    names = set(module._parameters)
    return names <= {"weight", "bias"} and (bool(names) or "Norm" in type(module).__name__)


def _width_of(module: nn.Module) -> int:
    shapes = {tuple(x.shape) for x in module.parameters()}
    if (shape := getattr(module, "normalized_shape", None)) is not None:
        shapes.add((shape,) if isinstance(shape, int) else tuple(shape))
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        raise Refusal("it does not normalise over exactly the last dimension")
    return shapes.pop()[0] if shapes else 24
