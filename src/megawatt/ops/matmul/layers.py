"""Linear layers that read one input, forward and backward, on any engine and in either precision."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.kernel.align import aligned_either_way
from megawatt.ops.matmul.kernel.epilogues import finish_apart
from megawatt.ops.matmul.kernel.quantize import quantize
from megawatt.ops.matmul.kernel.sums import column_sums
from megawatt.ops.matmul.operands import WEIGHT_BACKWARD, WEIGHT_FORWARD, Forms, Fp8Layouts, Operand, term_of
from megawatt.ops.matmul.sm90 import quantize as hopper_quantize
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.tiles.rows import as_rows

_PLAIN = Epilogue("plain", ())


class LinearLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    needs_weight: bool = False
    needs_bias: bool = False


class LayerGemms(NamedTuple):
    engine: str
    fp8: bool

    def forms(self, x: Tensor, want: Fp8Layouts) -> Forms:
        """Of [..., N], as rows."""
        if not any(want):
            return Forms()
        if self.fp8:
            return self._quantize([as_rows(x)], _PLAIN, [want])[0]
        x = x if x.ndim == 2 else as_rows(x)
        # Once here, where two products would each make the copy.
        if want.straight and want.turned and self.engine != "vendor" and not launches_skipped():
            x = aligned_either_way(x)
        return Forms(Operand(x), Operand(x.mT), x)

    def _quantize(self, sums: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]) -> list[Forms]:
        on_hopper = self.engine == "sm90" and not launches_skipped() and hopper_quantize.takes(sums, epilogue)
        return (hopper_quantize.quantize if on_hopper else quantize)(sums, epilogue, wants)

    def input_forms(self, x: Tensor, trains_weights: bool, ready: Tensors = (None, None)) -> Forms:
        """`ready` is from `ready_form`."""
        if ready[0] is not None:
            return Forms(Operand(ready[0], ready[1]))
        return self.forms(x, Fp8Layouts.of_input(forward=True, backward=trains_weights and self.fp8))

    def forms_after(self, sums: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]) -> list[Forms]:
        """Of the first results of an epilogue, whose sums are in memory."""
        if self.fp8:
            return self._quantize(sums, epilogue, wants)
        outputs = [empty_matrix(sums[0], *sums[0].shape) for _ in wants]
        finish_apart(sums, epilogue._replace(outputs=outputs))
        return [self.forms(output, want) for output, want in zip(outputs, wants, strict=True)]

    def forms_from(
        self,
        terms: Sequence[GemmTerm],
        epilogue: Epilogue,
        wants: Sequence[Fp8Layouts],
        like: Tensor,
        keep: bool = False,
    ) -> tuple[list[Forms], list[Tensor]]:
        """Of the first results of a product's epilogue, in the dtype of `like`; and with `keep`, its sums.

        In FP8, scales span more than a warp's share of a tile, so the epilogue runs in the kernel that quantises.
        """
        shape = len(terms[0].a), terms[0].b.shape[1]
        sums = [empty_matrix(like, *shape) for _ in terms if keep or self.fp8]
        if self.fp8:
            run_gemm(self.engine, terms, Epilogue("plain", sums))
            return self._quantize(sums, epilogue, wants), sums if keep else []
        outputs = [empty_matrix(like, *shape) for _ in wants]
        run_gemm(self.engine, terms, epilogue._replace(outputs=outputs + sums))
        return [self.forms(output, want) for output, want in zip(outputs, wants, strict=True)], sums

    def forward_terms(self, x: Forms, layers: Sequence[LinearLayer]) -> list[GemmTerm]:
        return [term_of(x.straight, self.forms(layer.weight, WEIGHT_FORWARD).straight, layer.bias) for layer in layers]

    def backward_terms(self, grads: Sequence[Forms], layers: Sequence[LinearLayer]) -> list[GemmTerm]:
        """Their sum is the input's gradient."""
        pairs = zip(grads, layers, strict=True)
        return [term_of(dy.straight, self.forms(layer.weight, WEIGHT_BACKWARD).turned) for dy, layer in pairs]

    def input_gradient(self, grads: Sequence[Forms], layers: Sequence[LinearLayer], leading: Sequence[int]) -> Tensor:
        dx = layers[0].weight.new_empty((*leading, layers[0].weight.shape[1]))
        run_gemm(self.engine, self.backward_terms(grads, layers), Epilogue("plain", [as_rows(dx)]))
        return dx

    def parameter_gradients(self, grads: Sequence[Forms], layers: Sequence[LinearLayer], x: Operand | None) -> Tensors:
        """(dweight, dbias) of each layer in turn, with one launch for all the weights. `x` is the input, turned."""
        found: list[Tensor | None] = []
        terms, outputs = [], []
        for dy, layer in zip(grads, layers, strict=True):
            dweight, dbias, weight = None, None, layer.weight
            if layer.needs_weight:
                # In the weight's own layout, as GPT-2's is, or autograd would copy it there.
                flipped = weight.stride(0) == 1 and not self.fp8
                terms.append(term_of(x, dy.turned) if flipped else term_of(dy.turned, x))
                outputs.append(weight.new_empty(weight.shape[::-1] if flipped else weight.shape))
                dweight = outputs[-1].mT if flipped else outputs[-1]
                if layer.needs_bias and self.engine == "sm90" and not (self.fp8 or flipped) and terms[-1].b.numel():
                    dbias = weight.new_empty(len(weight))
                    terms[-1] = terms[-1]._replace(row_sums=dbias)
            if layer.needs_bias and dbias is None and dy.sums is not None:
                dbias = column_sums(dy.sums, weight.dtype)
            found += [dweight, dbias]
        if terms:
            run_gemm(self.engine, terms, Epilogue("plain", outputs))
        return tuple(found)

    def gradients_of(self, layer: LinearLayer, dy: Tensor, x: Tensor | None) -> Tensors:
        """`parameter_gradients` of one layer, from plain tensors."""
        grads = [self.forms(dy, Fp8Layouts.of_gradient(False, layer.needs_weight, layer.needs_bias))]
        return self.parameter_gradients(grads, [layer], self.saved_input(x if layer.needs_weight else None, None, None))

    def saved_input(self, x: Tensor | None, values: Tensor | None, scales: Tensor | None) -> Operand | None:
        """Turned, from what `kept_input` picked."""
        if values is not None:
            return Operand(values, scales)
        return None if x is None else self.forms(x, Fp8Layouts.of_input(backward=True)).turned

    def input_extras(self, x: Forms) -> tuple[Any, Any]:
        """What a forward returns of its input for the backward."""
        return x.turned if self.fp8 and x.turned is not None else (None, None)


def closing_epilogue(
    y: Tensor, residual: Tensor | None, activation: str = "identity", z: Tensor | None = None
) -> Epilogue:
    """Writes an op's output, [..., N], and with `z` what went into the activation."""
    if residual is None and activation == "identity":
        return Epilogue("plain", [as_rows(y)])
    outputs = [as_rows(y)] if z is None else [as_rows(y), z]
    return Epilogue("activate", outputs, [] if residual is None else [as_rows(residual)], activation)
