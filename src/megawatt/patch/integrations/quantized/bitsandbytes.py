"""The linear layers of bitsandbytes.

A 4-bit layer's own forward is traced, down to the op that multiplies. LLM.int8() also quantises its activations and
reads their outliers on the host, so it is called as it is.
"""

import functools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.graph.composite import COMPOSITES, Composite
from megawatt.graph.origin import origin_of
from megawatt.graph.quantized import trace_dequantize, trace_linear, trace_table
from megawatt.graph.tracer import DIFFERENTIABLE, STAND_INS, Tracer, active_tracer
from megawatt.ops.matmul.formats.op import MAX_FEW_ROWS, may_read_packed
from megawatt.ops.matmul.formats.weight import NESTED_BLOCK, QuantizedWeight, WeightFormat, table_of
from megawatt.ops.precision import cast_for_matmul, matmul_dtype
from megawatt.patch.base import ForwardPatch, Patch, has_own_forward
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.quantized.library_call import like_linear, trace_library_call
from megawatt.runtime import private
from megawatt.runtime.backend_log import FALLBACK, BackendLog
from megawatt.runtime.device import KERNEL_DTYPES
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.ir import Value
from megawatt.runtime.refusal import Refusal

_MODULES = "bitsandbytes.nn.modules"
_NESTED_SCALES = "dequantize_blockwise"  # the kind of a node
# Up to this many rows, the library may multiply by the packed weight itself, which moves a ninth of the bytes.
# It gets the calls that are too long for our GEMM of few rows, and single rows, for which it has a GEMV.
_MAX_LIBRARY_ROWS = 512
_NO_KERNEL = "a 4-bit weight is trained, or has a dtype or a block size that no kernel takes"
FEW_ROWS = "its 4-bit layers ran in the GEMM of bitsandbytes, which is the better one for that many rows"


def is_layer(layer: Any) -> bool:
    return _is_a(layer, "Linear4bit") or _is_a(layer, "Linear8bitLt")


def why_stock(layer: Any) -> str | None:
    if _is_a(layer, "Linear8bitLt"):
        return "LLM.int8() quantises its activations too, so the layer's own forward runs"
    if not hasattr(torch.ops.bitsandbytes, "gemm_4bit"):
        return "4-bit layers are fused from bitsandbytes 0.50"
    if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
        return "bitsandbytes has repacked its weight for the CPU"
    return None


def operand_of(layer: Any) -> QuantizedWeight:
    packed, state = layer.weight, getattr(layer.weight, "quant_state", None) or layer.quant_state
    if state is None:
        raise Refusal("a 4-bit layer has not been quantised yet, which moving it to a device does")
    form = WeightFormat(layer.out_features, layer.in_features, state.blocksize, layer.compute_dtype or state.dtype)
    fits = tuple(state.shape) == (layer.out_features, layer.in_features)
    if not fits or not _has_kernel(packed, form) or (state.nested and state.state2.blocksize != NESTED_BLOCK):
        raise Refusal(_NO_KERNEL)
    values, table = packed.data, table_of(state.quant_type, packed.device)
    if not state.nested:
        return QuantizedWeight(form, values, state.absmax, None, table)
    outer = state.state2
    return QuantizedWeight(form, values, outer.absmax, None, table, state.absmax, outer.code, state.offset)


class LibraryLayerPatch(ForwardPatch):
    """A patch that only makes its layer one node of a trace."""

    pattern = "library layer"
    forward = ForwardPatch.stock

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.module
        if (tracer := active_tracer.value) is None or len(args) != 1 or kwargs:
            return self.stock(*args, **kwargs)
        with private.no_torch_functions():  # the weight is no part of the trace
            if layer.weight.requires_grad:
                tracer.refuse("an 8-bit layer of it is trained")
        fake = functools.partial(like_linear, layer.out_features)
        return trace_library_call(tracer, functools.partial(_run_layer, layer), fake, args[0], layer.bias)


def helpers_of(patches: Iterable[Patch]) -> Iterator[Patch]:
    """Yields a patch for each LLM.int8() layer that a trace may reach."""
    owners = (patch.module for patch in patches if isinstance(patch, FusedPatch) or patch.pattern == "attention")
    layers = dict.fromkeys(layer for owner in owners for layer in owner.modules() if _is_a(layer, "Linear8bitLt"))
    return (LibraryLayerPatch(layer) for layer in layers if not has_own_forward(layer))


def _is_a(layer: Any, name: str) -> bool:
    """Returns whether the layer has the forward of the library's class of that name."""
    owner = next((base for base in type(layer).__mro__ if "forward" in vars(base)), object)
    return (owner.__module__, owner.__name__) == (_MODULES, name)


def _run_layer(layer: Any, x: Tensor, _bias: Tensor | None) -> Any:
    # Under autocast the result's dtype depends on whether x has outliers, and a trace knows only one.
    return type(layer).forward(layer, x).to(x.dtype)


def _trace_gemm_4bit(
    tracer: Tracer,
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    (rows, cols), nested = shape, (absmax_8bit, absmax_code, absmax_offset)
    if x.shape[-1] != cols:
        tracer.refuse("a 4-bit weight does not fit its input")
    weight = _operand(tracer, packed, WeightFormat(rows, cols, blocksize, matmul_dtype(x)), quant_type, absmax, nested)
    count = tracer.sizes.wrap(x.shape[:-1].numel())
    if (
        may_read_packed(x)
        and not forced_backend("dequantize")
        and (count <= 1 or MAX_FEW_ROWS < count <= _MAX_LIBRARY_ROWS)
    ):
        arguments = x, bias, weight.values, (rows, cols), absmax, blocksize, quant_type, nested
        y: Tensor = tracer.leaf(_library_gemm, lambda x, *_: cast_for_matmul(like_linear(rows, x)), *arguments)
        tracer.unshared.add(tracer.value_of(y))
        return y
    return trace_linear(tracer, x, weight, bias)


def _trace_dequantize_4bit(
    tracer: Tracer,
    packed: Tensor,
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """Traces the dequantisation for which DoRA asks. In the same dtype, it is the node that its base layer reads."""
    scales, nested = tracer.value_of(absmax), list[Value]()
    if len(shape) != 2:
        tracer.refuse("a 4-bit weight is no matrix")
    if scales.kind == "add" and scales.args[0].kind == _NESTED_SCALES and not (scales.kwargs or scales.args[1].ndim):
        (codes, outer, table), offset = scales.args[0].args, scales.args[1]
        scales, nested = outer, [codes, table, offset]
    form = WeightFormat(shape[0], shape[1], blocksize, dtype)
    return trace_dequantize(tracer, _operand(tracer, packed, form, quant_type, scales, nested))


def _trace_nested_scales(
    tracer: Tracer, codes: Tensor, scales: Tensor, table: Tensor, blocksize: int, dtype: torch.dtype
) -> Tensor:
    if (blocksize, dtype) != (NESTED_BLOCK, torch.float32):
        tracer.refuse("it runs code of its own outside PyTorch's functions (bitsandbytes::dequantize_blockwise)")
    fake = functools.partial(torch.zeros_like, codes, dtype=dtype)
    return tracer.leaf(_nested_scales, lambda *_: fake(), codes, scales, table, kind=_NESTED_SCALES)


def _nested_scales(codes: Tensor, scales: Tensor, table: Tensor) -> Any:
    return torch.ops.bitsandbytes.dequantize_blockwise.default(codes, scales, table, NESTED_BLOCK, torch.float32)


def _has_kernel(packed: Tensor, form: WeightFormat) -> bool:
    return not packed.requires_grad and form.dtype in KERNEL_DTYPES and form.block % 8 == 0


def _operand(
    tracer: Tracer, packed: Tensor, form: WeightFormat, quant_type: str, scales: Any, nested: Sequence[Any]
) -> QuantizedWeight:
    if not _has_kernel(packed, form):
        tracer.refuse(_NO_KERNEL)
    tracer.sizes.check_fixed(form.rows * form.cols)
    values = tracer.value_of(packed)
    while values.kind in ("reshape", "data"):
        values = values.args[0]
    table = trace_table(tracer, quant_type, packed.device)
    return QuantizedWeight(form, values, scales, None, table, *nested)


def _library_gemm(x: Tensor, bias: Tensor | None, packed: Tensor, *rest: Any) -> Any:
    *arguments, nested = rest
    BackendLog.note({(FALLBACK, FEW_ROWS)})
    # Only one of the library's two paths follows autocast, and a launch plan replays with that off.
    x, bias = cast_for_matmul(x), cast_for_matmul(bias)
    return torch.ops.bitsandbytes.gemm_4bit.default(x, packed.view(-1, 1), *arguments, bias, *nested)


def _is_matmul_4bit(frame: types.FrameType) -> bool:
    """Returns whether this is the autograd.Function around the op, whose backward is that of a frozen linear layer."""
    code = frame.f_code
    is_named = code.co_qualname == "MatMul4Bit.forward" and "gemm_4bit" in code.co_names
    return is_named and origin_of(code, frame.f_globals) == "library"


COMPOSITES[f"{_MODULES}.Params4bit"] = Composite(nested=("quant_state", "state2"))
STAND_INS["bitsandbytes::gemm_4bit"] = _trace_gemm_4bit
STAND_INS["bitsandbytes::dequantize_4bit"] = _trace_dequantize_4bit
STAND_INS["bitsandbytes::dequantize_blockwise"] = _trace_nested_scales
DIFFERENTIABLE.append(_is_matmul_4bit)
