"""Keeps a model's weights packed. compressed-tensors itself has no forward for them, and expands them all first."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.graph.composite import COMPOSITES, Composite
from megawatt.graph.quantized import trace_linear, trace_quantize_input, trace_table
from megawatt.graph.tracer import Tracer, active_tracer
from megawatt.ops.matmul.formats.op import dequantize, plain_linear, quantize_input, quantized_linear
from megawatt.ops.matmul.formats.weight import QuantizedWeight, WeightFormat, table_of
from megawatt.ops.precision import cast_for_matmul, matmul_dtype
from megawatt.patch.base import ForwardPatch, Patch
from megawatt.patch.integrations import hooks
from megawatt.patch.integrations.quantized.compressed import formats, library
from megawatt.patch.integrations.quantized.compressed.weight import PackedLayerWeight
from megawatt.patch.integrations.quantized.library_call import like_linear, trace_library_call
from megawatt.runtime import private, recompute
from megawatt.runtime.refusal import Refusal


class DecompressionPatch(Patch):
    """Holds off the hook that would expand every weight in the model's first forward."""

    pattern = "decompression"

    def install(self) -> None:
        super().install()
        registered = self.module._forward_pre_hooks
        self._held = {key: registered.pop(key) for key in list(registered) if hooks.is_decompression(registered[key])}
        for part in self.module.modules():
            if vars(part).get("quantization_status") == "compressed" and not formats.is_layer(part):
                library.decompress(part)  # such as an embedding, whose own forward is to run

    def remove(self) -> None:
        super().remove()
        if "ct_decompress_hook" in vars(self.module):  # or the library has taken its hook off since
            registered: Any = self.module._forward_pre_hooks
            registered.update(self._held)
            for key in self._held:
                registered.move_to_end(key, last=False)


class CompressedLayerPatch(ForwardPatch):
    """The forward of a linear layer. It runs where stock code would, too, since that cannot read a packed weight."""

    pattern = "compressed layer"
    _format: WeightFormat | None = None  # of a packed weight that our kernels read
    _table: Tensor | None = None  # no buffer, since casting the model would cast that

    def install(self) -> None:
        super().install()
        layer: Any = self.module
        if formats.is_packed(layer):
            if layer.weight_scale.requires_grad:  # as it is loaded. Expanding a layer freezes it, with its bias.
                layer.requires_grad_(False)
            with contextlib.suppress(Refusal):
                self._format = formats.format_of(layer)
                self._prepare()
            if not layer.weight_scale.is_meta:  # accelerate reads an offloaded parameter by this name
                shape = layer.out_features, layer.in_features
                vars(layer)["weight"] = PackedLayerWeight(self, shape, layer.weight_scale)

    def remove(self) -> None:
        super().remove()
        self._detach()

    def stock(self, input: Tensor) -> Any:  # the argument's name is nn.Linear's
        layer: Any = self.module
        x, weight = self._quantized(input), self.operand()
        if weight is None:
            y = plain_linear(x, self.dense_weight(), layer.bias)
        else:
            y = quantized_linear(x, weight, layer.bias)
        return library.quantized_activations(layer, y, "output")

    forward = stock

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        return torch.compiler.disable(self.stock)(*args, **kwargs)

    def monitored(self, input: Tensor) -> Any:
        return self.stock(input) if (tracer := active_tracer.value) is None else self._trace(tracer, input)

    def dense_weight(self) -> Tensor:
        layer: Any = self.module
        if not formats.is_packed(layer):
            return layer._parameters["weight"]  # type: ignore[no-any-return]
        if (weight := self.operand()) is not None:
            return dequantize(weight)
        dense = (make := functools.partial(_by_the_library, layer, matmul_dtype(layer.weight_scale)))()
        if torch.is_grad_enabled() and not hooks.is_offloaded(layer):
            recompute.offer_weight(dense, make)
        return dense

    def expand(self) -> Tensor:
        """Expands the weight for good, and returns it."""
        if formats.is_packed(self.module):
            self._detach()
            library.decompress(self.module)
        return self.dense_weight()

    def operand(self, table: Callable[[str, torch.device], Tensor] | None = None) -> QuantizedWeight | None:
        """Returns the weight if it is packed in a format that our kernels read."""
        layer: Any = self.module
        if self._format is None or not formats.is_packed(layer):
            return None
        # Casting the model also casts e4m3 values.
        if not self._format.low_first and formats.values_of(layer).itemsize > 1:
            return None
        form = self._format._replace(dtype=matmul_dtype(layer.weight_scale))
        return formats.operand_of(layer, form, table or self._own_table)

    def _quantized(self, x: Tensor) -> Tensor:
        try:
            quantization = formats.input_quantization(self.module)
        except Refusal:
            return library.quantized_activations(self.module, x, "input")
        return x if quantization is None else quantize_input(x, quantization)

    def _trace(self, tracer: Tracer, x: Tensor) -> Any:
        layer: Any = self.module
        with private.no_torch_functions():
            is_ours = formats.why_stock(layer) is None
        if not is_ours:
            # The trace must know that no gradient passes through quantised activations.
            is_cut = layer.quantization_scheme.input_activations and vars(layer).get("quantization_enabled", True)
            fake = functools.partial(_like_result, layer.out_features)
            run = functools.partial(_run_layer, self)
            return trace_library_call(tracer, run, fake, x.detach() if is_cut else x, layer.bias)
        if (quantization := formats.input_quantization(layer)) is not None:
            x = trace_quantize_input(tracer, x.detach(), quantization)
        return F.linear(x, layer.weight, layer.bias)

    def _prepare(self) -> None:
        """Makes what an operand needs besides the checkpoint's tensors, which a CUDA graph's capture could not."""
        layer: Any = self.module
        if formats.has_packed_zero_points(layer):
            layer.register_buffer(formats.ZERO_POINTS, formats.unpacked_zero_points(layer), persistent=False)
            self._loading = layer.register_load_state_dict_post_hook(_unpack_again)
        self.operand()

    def _own_table(self, name: str, device: torch.device) -> Tensor:
        if self._table is None or self._table.device != device:
            self._table = table_of(name, device)
        return self._table

    def _detach(self) -> None:
        layer, self._format = self.module, None
        if type(vars(layer).get("weight")) is PackedLayerWeight:
            del vars(layer)["weight"]
        if (handle := vars(self).pop("_loading", None)) is not None:
            delattr(layer, formats.ZERO_POINTS)
            handle.remove()


def helpers_in(root: nn.Module) -> Iterator[Patch]:
    for module in root.modules():
        if any(map(hooks.is_decompression, module._forward_pre_hooks.values())):
            yield DecompressionPatch(module)
        if formats.is_layer(module):
            yield CompressedLayerPatch(module)


def _unpack_again(layer: nn.Module, _: Any) -> None:
    layer.get_buffer(formats.ZERO_POINTS).copy_(formats.unpacked_zero_points(layer))  # a graph may hold its address


def _run_layer(patch: CompressedLayerPatch, x: Tensor, _bias: Tensor | None) -> Any:
    return patch.stock(x)


def _by_the_library(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    return library.dequantized(layer).to(dtype, copy=True)  # a recipe is kept for a tensor that is no view


def _like_result(width: int, *args: Any) -> Tensor:
    return cast_for_matmul(like_linear(width, *args))  # type: ignore[no-any-return]


def _trace_linear(tracer: Tracer, x: Tensor, weight: PackedLayerWeight, bias: Tensor | None = None) -> Tensor:
    if (operand := weight.patch.operand(functools.partial(trace_table, tracer))) is None:
        tracer.refuse("it multiplies by a weight that only compressed-tensors can read")
    return trace_linear(tracer, x, operand, bias)


COMPOSITES[f"{PackedLayerWeight.__module__}.{PackedLayerWeight.__name__}"] = Composite(linear=_trace_linear)
