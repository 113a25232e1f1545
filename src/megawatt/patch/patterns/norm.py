"""RMSNorm and LayerNorm modules, whatever their class."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.ops.group_norm.op import group_norm
from megawatt.ops.norm.invertible import vetted
from megawatt.ops.norm.op import norm
from megawatt.ops.norm.reference import normalize
from megawatt.patch.base import (
    Findings,
    ForwardPatch,
    Mismatch,
    each_module,
    is_plain,
    require_class_forward,
    stand_in,
)
from megawatt.runtime.backends import forced_backend
from megawatt.runtime.device import why_no_triton

_PROBED_DIMS = (2, 3, 4)


class NormForm(NamedTuple):
    center: bool
    offset: float
    width: int | None  # None if the module takes any
    eps_attribute: str


class Norm:
    """Runs a norm module's mathematics on our kernel. Making one proves that they agree."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.form = _probe(module)
        self.dtypes: dict[tuple[Any, ...], torch.dtype] = {}

    def takes(self, x: Any) -> bool:
        weight, bias = _parameters(self.module)
        if not (is_plain(x) and x.ndim in _PROBED_DIMS and self.form.width in (None, x.shape[-1])):
            return False
        if self.form.center and why_no_triton(x) is not None and forced_backend("layer_norm") is None:
            return False  # PyTorch's own LayerNorm beats our reference
        return all(p is None or (is_plain(p) and p.device == x.device) for p in (weight, bias))

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, *, invertible: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        center, offset, _, eps_attribute = self.form
        weight, bias = _parameters(self.module)
        eps = _eps(self.module, eps_attribute)
        dtype = self._result_dtype(x, x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
        return norm(
            x, residual, weight, bias, center=center, eps=eps, offset=offset, dtype=dtype,
            vetted=invertible and not offset and vetted(self.module, dtype), **options,
        )  # fmt: skip

    def _result_dtype(self, x: Tensor, dtype: torch.dtype) -> torch.dtype:
        """Families differ in where they cast, so ask the module's own forward, once."""
        weight, device = getattr(self.module, "weight", None), "cuda" if x.is_cuda else "cpu"
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (dtype, None if weight is None else weight.dtype, device, autocast)
        compiling = torch.compiler.is_compiling()
        if not compiling and key in self.dtypes:
            return self.dtypes[key]
        with torch.no_grad():
            found: torch.dtype = (
                type(self.module)
                .forward(self.module, x.new_ones((1,) * (x.ndim - 1) + x.shape[-1:], dtype=dtype))
                .dtype
            )
        if not compiling:
            self.dtypes[key] = found
        return found


class NormPatch(ForwardPatch):
    pattern = "norm"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.norm = Norm(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self.norm.takes(args[0]):
            return self.norm(args[0])[0]
        return self.stock(*args, **kwargs)

    compiled = forward


class GroupNormPatch(ForwardPatch):
    pattern = "norm"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        parameters = module.weight, module.bias
        takes = is_plain(x) and x.ndim > 2 and x.shape[1] == module.num_channels and x.shape[2:].numel() > 1
        if not takes or not all(p is None or (is_plain(p) and p.device == x.device) for p in parameters):
            return self.stock(*args, **kwargs)
        if why_no_triton(x) is not None and forced_backend("group_norm") is None:
            return self.stock(x)
        y = group_norm(x, module.num_groups, *parameters, eps=module.eps)
        # The caller may take a view that needs PyTorch's layout, so ask it for that.
        stays_last = not y.is_contiguous() and not _stock_group_norm(x).is_contiguous()
        return y if stays_last else y.contiguous()


def _stock_group_norm(x: Tensor) -> Tensor:
    """Of a corner of x, in its layout."""
    return torch.group_norm(x.detach()[(slice(1), *(slice(2),) * (x.ndim - 1))].clone(), 1)


def find(root: nn.Module) -> Findings:
    return each_module(root, "norm", _match)


def _match(module: nn.Module) -> ForwardPatch | None:
    if type(module).forward is nn.GroupNorm.forward:
        require_class_forward(module)
        return GroupNormPatch(module)
    return NormPatch(module) if looks_like_norm(module) else None


def looks_like_norm(module: nn.Module) -> bool:
    if module._modules or module._buffers or isinstance(module, nn.GroupNorm) or _eps_attribute(module) is None:
        return False
    return set(module._parameters) <= {"weight", "bias"} and (
        bool(module._parameters) or "Norm" in type(module).__name__
    )


def _parameters(module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
    return getattr(module, "weight", None), getattr(module, "bias", None)


def _eps_attribute(module: nn.Module) -> str | None:
    return next(
        (name for name, value in vars(module).items() if "eps" in name and isinstance(value, float | None)), None
    )


def _eps(module: nn.Module, attribute: str) -> float:
    eps: float | None = getattr(module, attribute)
    return torch.finfo(torch.float32).eps if eps is None else eps


def _probe(module: nn.Module) -> NormForm:
    """Fresh weights hide the variants, so the probe has random ones, on the CPU wherever the real ones are."""
    require_class_forward(module)
    given = [p for p in _parameters(module) if p is not None]
    shapes = {tuple(p.shape) if isinstance(p, Tensor) else () for p in given}
    if hasattr(module, "normalized_shape"):
        shape: Any = module.normalized_shape
        shapes.add((shape,) if isinstance(shape, int) else tuple(shape))
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        raise Mismatch("it does not normalise over exactly the last dimension")
    width = next(iter(shapes))[0] if shapes else None
    attribute = _eps_attribute(module)
    assert attribute is not None
    eps = _eps(module, attribute)

    generator = torch.Generator().manual_seed(0)
    double = stand_in(module)
    forms = set(itertools.product((False, True), (0.0, 1.0)))
    for dims, training, dtype in zip(
        _PROBED_DIMS, (True, False, True), (torch.float32, torch.float32, torch.bfloat16), strict=True
    ):

        def draw(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(dtype)

        double.training = training
        for name, parameter in module._parameters.items():
            double._parameters[name] = None if parameter is None else nn.Parameter(draw(*parameter.shape))
        # One row is small enough for eps to count, and one large enough to meet a clamp.
        sizes = torch.tensor([[1.0], [eps**0.5 or 1.0], [300.0]], dtype=dtype, device="cpu")
        x = (draw(*(2,) * (dims - 2), 3, width or 24) + 1) * sizes
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
                theirs = type(module).forward(double, x)
        except Exception as error:
            raise Mismatch(f"its forward does not take a plain [..., {x.shape[-1]}] tensor ({error})") from error
        forms = {form for form in forms if _agrees(theirs, x, double, eps, *form)}
    if not forms:
        raise Mismatch("its forward is neither RMSNorm nor LayerNorm")
    return NormForm(*min(forms), width, attribute)


def _agrees(theirs: Any, x: Tensor, double: nn.Module, eps: float, center: bool, offset: float) -> bool:
    with torch.no_grad():
        ours = normalize(x, *_parameters(double), center=center, eps=eps, offset=offset)
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return False
    tolerance = 2e-5 if x.dtype == torch.float32 else 3e-2
    return bool(((theirs - ours).norm(dim=-1) <= tolerance * ours.norm(dim=-1)).all())
