"""The forward and backward GEMMs of linear layers that share one input, on any engine and in either precision."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix, is_column_major
from megawatt.ops.matmul.kernel.align import aligned, aligned_either_way
from megawatt.ops.matmul.kernel.epilogues import run_epilogue
from megawatt.ops.matmul.kernel.quantize import quantize
from megawatt.ops.matmul.kernel.sums import column_sums
from megawatt.ops.matmul.operands import WEIGHT_BACKWARD, WEIGHT_FORWARD, Fp8Layouts, Operand, OperandLayouts, term_of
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

    def layouts(self, x: Tensor, want: Fp8Layouts) -> OperandLayouts:
        """Flattens x [..., N] to rows, and returns it in the wanted layouts."""
        if not any(want):
            return OperandLayouts()
        if self.fp8:
            return self._quantize([as_rows(x)], _PLAIN, [want])[0]
        x = x if x.ndim == 2 else as_rows(x)
        # Align once here, or each of two GEMMs would make the copy.
        if want.row_major and want.transposed and self.engine != "vendor" and not launches_skipped.value:
            x = aligned_either_way(x)
        return OperandLayouts(Operand(x), Operand(x.mT), x)

    def _quantize(
        self, sources: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]
    ) -> list[OperandLayouts]:
        on_hopper = self.engine == "sm90" and not launches_skipped.value and hopper_quantize.supports(sources, epilogue)
        return (hopper_quantize.quantize if on_hopper else quantize)(sources, epilogue, wants)

    def grouped_operand(self, b: Tensor) -> Operand:
        """Returns each group's B [E, K, N] in FP8, as [E, N, K]."""
        source, want = (b.mT, WEIGHT_FORWARD) if b.stride(1) == 1 else (b, WEIGHT_BACKWARD)
        (layouts,) = self._quantize([aligned(source)], _PLAIN, [want])
        operand = layouts.row_major or layouts.transposed
        assert operand is not None
        return operand

    def input_layouts(self, x: Tensor, trains_weights: bool, x_fp8: Tensors = (None, None)) -> OperandLayouts:
        """Returns the layouts of a forward's input. `x_fp8` comes from `prequantized`."""
        values, scales = x_fp8
        if values is not None:
            return OperandLayouts(Operand(values, scales))
        return self.layouts(x, Fp8Layouts.of_input(forward=True, backward=trains_weights and self.fp8))

    def epilogue_layouts(
        self, sources: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]
    ) -> list[OperandLayouts]:
        """Applies an epilogue to GEMM results that are in memory, and returns the layouts of its first outputs."""
        if self.fp8:
            return self._quantize(sources, epilogue, wants)
        outputs = [empty_matrix(sources[0], *sources[0].shape) for _ in wants]
        run_epilogue(sources, epilogue._replace(outputs=outputs))
        return [self.layouts(output, want) for output, want in zip(outputs, wants, strict=True)]

    def gemm_layouts(
        self,
        terms: Sequence[GemmTerm],
        epilogue: Epilogue,
        wants: Sequence[Fp8Layouts],
        like: Tensor,
        save: bool = False,
    ) -> tuple[list[OperandLayouts], list[Tensor]]:
        """Runs a GEMM. Returns the layouts of the epilogue's first outputs and, with `save`, the pre-activations.

        Buffers have the dtype of `like`. Only a row-major FP8 scale lies within one warp's part of a tile, so for any
        other layout the epilogue runs in the quantisation kernel.
        """
        shape = len(terms[0].a), terms[0].b.shape[1]
        quantizes = self.fp8 and self.engine == "sm90" and "grad" not in epilogue.kind and [*wants] == [Fp8Layouts(1)]
        sources = [empty_matrix(like, *shape) for _ in terms if save or (self.fp8 and not quantizes)]
        if quantizes:
            out = Operand.empty_in_fp8(like, *shape, 1)
            run_gemm(self.engine, terms, epilogue._replace(outputs=[out.values, *sources], scales=out.scales))
            return [OperandLayouts(out)], sources
        if self.fp8:
            run_gemm(self.engine, terms, Epilogue("plain", sources))
            return self._quantize(sources, epilogue, wants), sources if save else []
        outputs = [empty_matrix(like, *shape) for _ in wants]
        run_gemm(self.engine, terms, epilogue._replace(outputs=outputs + sources))
        return [self.layouts(output, want) for output, want in zip(outputs, wants, strict=True)], sources

    def forward_terms(self, x: OperandLayouts, layers: Sequence[LinearLayer]) -> list[GemmTerm]:
        return [
            term_of(x.row_major, self.layouts(layer.weight, WEIGHT_FORWARD).row_major, layer.bias) for layer in layers
        ]

    def backward_terms(self, grads: Sequence[OperandLayouts], layers: Sequence[LinearLayer]) -> list[GemmTerm]:
        """Returns the terms whose sum is the input's gradient."""
        pairs = zip(grads, layers, strict=True)
        return [term_of(dy.row_major, self.layouts(layer.weight, WEIGHT_BACKWARD).transposed) for dy, layer in pairs]

    def input_gradient(
        self, grads: Sequence[OperandLayouts], layers: Sequence[LinearLayer], leading: Sequence[int]
    ) -> Tensor:
        dx = layers[0].weight.new_empty((*leading, layers[0].weight.shape[1]))
        run_gemm(self.engine, self.backward_terms(grads, layers), Epilogue("plain", [as_rows(dx)]))
        return dx

    def parameter_gradients(
        self, grads: Sequence[OperandLayouts], layers: Sequence[LinearLayer], *inputs: Operand | None
    ) -> Tensors:
        """Returns dweight and dbias of each layer in turn, from one grouped GEMM.

        `inputs` has the transposed input of each layer, or the one that they share.
        """
        gradients: list[Tensor | None] = []
        terms, outputs = [], []
        for dy, layer, x in zip(grads, layers, itertools.cycle(inputs), strict=False):
            dweight, dbias, weight = None, None, layer.weight
            if layer.needs_weight:
                # Write dweight in the weight's own layout (GPT-2's is column-major), or autograd would copy it.
                column_major = is_column_major(weight) and not self.fp8
                terms.append(term_of(x, dy.transposed) if column_major else term_of(dy.transposed, x))
                outputs.append(weight.new_empty(weight.shape[::-1] if column_major else weight.shape))
                dweight = outputs[-1].mT if column_major else outputs[-1]
                can_fuse_dbias = self.engine == "sm90" and not (self.fp8 or column_major)
                if layer.needs_bias and can_fuse_dbias and terms[-1].b.numel():
                    dbias = weight.new_empty(len(weight))
                    terms[-1] = terms[-1]._replace(row_sums=dbias)
            if layer.needs_bias and dbias is None and dy.col_sums is not None:
                dbias = column_sums(dy.col_sums, weight.dtype)
            gradients += [dweight, dbias]
        if terms:
            run_gemm(self.engine, terms, Epilogue("plain", outputs))
        return tuple(gradients)

    def gradients_of(self, layer: LinearLayer, dy: Tensor, x: Tensor | None) -> Tensors:
        """Returns dweight and dbias of one layer, from plain tensors."""
        grads = [self.layouts(dy, Fp8Layouts.of_gradient(False, layer.needs_weight, layer.needs_bias))]
        return self.parameter_gradients(grads, [layer], self.saved_input(x if layer.needs_weight else None, None, None))

    def saved_input(self, x: Tensor | None, values: Tensor | None, scales: Tensor | None) -> Operand | None:
        """Returns the transposed input, from the tensors that `input_to_save` picked."""
        if values is not None:
            return Operand(values, scales)
        return None if x is None else self.layouts(x, Fp8Layouts.of_input(backward=True)).transposed

    def input_extras(self, x: OperandLayouts) -> tuple[Tensor | None, Tensor | None]:
        """Returns the values and scales of the transposed FP8 input, which a forward saves for its backward."""
        return x.transposed if self.fp8 and x.transposed is not None else (None, None)


def output_epilogue(
    y: Tensor, residual: Tensor | None, activation: str = "identity", z: Tensor | None = None
) -> Epilogue:
    """Returns the epilogue that writes an op's output y [..., N], and the pre-activation into `z` if that is given."""
    if residual is None and activation == "identity":
        return Epilogue("plain", [as_rows(y)])
    outputs = [as_rows(y)] if z is None else [as_rows(y), z]
    return Epilogue("activate", outputs, [] if residual is None else [as_rows(residual)], activation)
