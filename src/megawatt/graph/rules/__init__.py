"""The fusion rules. A rule looks at one node, and fuses it with its neighbours if they match its pattern."""

import contextlib
from collections.abc import Sequence
from typing import Any

from megawatt.graph.ordering import largest_output_last
from megawatt.graph.quantized import with_quantized_operands
from megawatt.graph.rewriter import Options, Rewriter, is_float
from megawatt.graph.rules import (
    activations,
    adapters,
    attention,
    conv_chains,
    convolutions,
    copies,
    heads,
    joins,
    layers,
    merged,
    merged_heads,
    modulation,
    norms,
    output_gemms,
    recurrent,
    rope,
    rotations,
    softmax_attention,
    video,
    weight_casts,
    weight_slices,
)
from megawatt.graph.rules.columns import CATS
from megawatt.runtime.ir import Program

_LINEAR = ("attention", "mlp", "block", "recurrent")
_DENOISER = ("attention", "block")
# (the patterns that turn it on, the nodes at which it starts, rule). An earlier one has the first claim on a sum.
_RULES = (
    (_DENOISER, ("type_as",), copies.type_as),
    (_DENOISER, ("new_empty", "new_full", "new_ones", "new_zeros"), copies.factory),
    (_DENOISER, ("swapaxes", "swapdims"), copies.swapaxes),
    (_DENOISER, CATS, copies.rejoined),
    (_DENOISER, ("repeat_interleave",), copies.repeated_once),
    (_LINEAR, layers.MATMULS, layers.matmul_as_linear),
    (("attention",), ("softmax",), softmax_attention.written_out),
    (("attention",), ("scaled_dot_product_attention",), softmax_attention.causal_mask),
    (("attention",), ("scaled_dot_product_attention",), copies.repeated_heads),
    (_DENOISER, ("",), copies.interleaving_writes),
    (_DENOISER, ("",), copies.written_tokens),
    (("block",), ("conv3d",), copies.patch_embedding),
    (("block",), ("conv2d",), copies.image_patches),
    (("block",), ("linear",), weight_slices.joined_input),
    (("block",), ("linear",), weight_slices.split_output),
    (("block",), norms.ROOTS, modulation.narrow_for_gemms),
    (_LINEAR, ("addmm",), layers.addmm_as_linear),
    (("mlp",), ("tanh", "erf", "sigmoid"), activations.decomposed),
    (("mlp",), ("square", "pow", "mul"), activations.squared_relu),
    (("resnet",), ("group_norm",), convolutions.group_norm),
    (("resnet",), ("conv1d", "conv_transpose1d"), convolutions.conv1d),
    (("resnet",), ("reshape", "flatten"), video.shuffle),
    (("resnet",), ("repeat", "repeat_interleave"), video.repeated_channels),
    (("resnet",), ("conv3d",), video.conv_input),
    (("resnet",), ("conv3d",), video.convolution),
    (("resnet",), ("interpolate",), convolutions.upsample),
    (("resnet",), ("conv2d",), convolutions.conv2d),
    (_LINEAR, ("add",), adapters.adapter),
    (_LINEAR, ("linear",), weight_casts.at_once),
    (("attention",), ("linear",), merged_heads.split_in_three),
    (("recurrent",), ("transpose",), recurrent.transposes),
    (("recurrent",), ("recurrent",), recurrent.split_convolution),
    (("norm", "recurrent"), ("rsqrt", "sqrt", "pow"), recurrent.gated_rms_norm),
    (("attention",), ("scaled_dot_product_attention",), heads.prepare),
    (("rope",), rotations.ENDS, rope.rotation),
    (("block",), ("add",), modulation.layer_scale),
    (("block",), ("add",), output_gemms.claim),
    (("block",), norms.ROOTS, modulation.adaptive_norm),
    (("block",), norms.ROOTS, norms.with_sum),
    (("block",), norms.ROOTS, norms.before_residual),
    (("norm",), norms.ROOTS, norms.standalone),
    (("norm",), ("group_norm",), norms.standalone_group_norm),
    (("mlp",), ("linear",), layers.mlp),
    (("block",), (output_gemms.KIND,), output_gemms.into_gemm),
    (("mlp",), ("gelu", "silu"), merged.gate),
    (("mlp",), ("gelu", "silu"), layers.gate),
    (("mlp",), ("linear",), layers.with_epilogue),
    (("attention",), ("scaled_dot_product_attention",), attention.sdpa),
    (("attention",), ("linear",), attention.qkv),
    (("recurrent",), ("linear",), recurrent.projections),
    (_LINEAR, ("linear",), layers.standalone),
    (("attention",), ("__getitem__",), merged.slices),
    (("block",), ("add",), modulation.gated_residual),
    (("block",), (modulation.KIND,), modulation.before_residual),
    (("block",), ("mul",), norms.addcmul),
    (("attention",), (heads.KIND,), joins.values),
    (("block",), CATS, joins.norms),
    (("resnet",), (convolutions.CONV1D,), conv_chains.conv1d_chain),
)
_FOR_FIXED_SIZES = {module.__name__ for module in (copies, heads, modulation, output_gemms, weight_slices)}
# The rules for spellings that only the user's code has.
_ONLY_FOR_USERS = {
    copies.factory,
    copies.image_patches,
    layers.matmul_as_linear,
    softmax_attention.written_out,
    softmax_attention.causal_mask,
    merged_heads.split_in_three,
    modulation.layer_scale,
}
# The rules for fixed sizes that the user's code gets with dynamic sizes too.
_ALSO_FOR_USERS = {
    copies.type_as,
    copies.factory,
    copies.repeated_once,
    copies.repeated_heads,
    modulation.narrow_for_gemms,
}
PATTERNS = frozenset(pattern for patterns, *_ in _RULES for pattern in patterns)


def fused(program: Program, options: Options) -> tuple[Program, set[tuple[str, Any]]]:
    """Returns the fused program, and a set of (pattern, patch) for the patterns that fused something.

    Each such pattern is paired with None, and with every patch whose module ran a fused node.
    """
    rewriter = _rewritten(program, options, _RULES)
    program = rewriter.finished() if options.has_dynamic_sizes else largest_output_last(rewriter.finished())
    return with_quantized_operands(program), rewriter.fused


def with_tokens_in_rows(program: Program) -> Program:
    """Returns a trace without the transposes and reshapes by which a recurrent mixer hides where its tokens are."""
    if not any(node.kind == "recurrent" for node in program.nodes):
        return program
    rules = [each for each in _RULES if each[2] in (recurrent.transposes, recurrent.gated_rms_norm)]
    return _rewritten(program, Options(frozenset(["recurrent"]), has_dynamic_sizes=True), rules).finished()


def _applies(rule: Any, patterns: Sequence[str], options: Options) -> bool:
    if options.patterns.isdisjoint(patterns) or (rule in _ONLY_FOR_USERS and not options.is_users):
        return False
    if not options.has_dynamic_sizes or (rule in _ALSO_FOR_USERS and options.is_users):
        return True
    return patterns != ("resnet",) and rule.__module__ not in _FOR_FIXED_SIZES


def _rewritten(program: Program, options: Options, rules: Sequence[Any]) -> Rewriter:
    rewriter = Rewriter(program, options)
    for patterns, kinds, rule in rules:
        if not _applies(rule, patterns, options):
            continue
        rewriter.pattern = patterns[0] if len(patterns) == 1 else "linear"
        for node in [node for node in rewriter.graph.nodes if node.kind in kinds]:
            is_live = node not in rewriter.erased and node.is_tensor and node.reads
            if is_live and node.shape.numel() and is_float(node, node.reads[0] if node.kind else node):
                with contextlib.suppress(KeyError):  # from `bind_arguments`, for an option that the rule does not know
                    rule(rewriter, node)
    return rewriter
