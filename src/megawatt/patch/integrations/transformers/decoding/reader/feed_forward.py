"""Reads an MLP, and a mixture of experts."""

from megawatt.engines.decode.megakernel.stages import Buffer, ExpertsStage, Input, Nonlinearity, Router
from megawatt.patch.integrations.transformers.decoding.reader.builder import LayerVariant, StageBuilder
from megawatt.patch.integrations.transformers.decoding.reader.matrices import experts_matrix_of, matrix_of, shape_of
from megawatt.patch.integrations.transformers.decoding.reader.parts import LayerParts, MlpParts, MoeParts
from megawatt.runtime.refusal import Refusal


def read_feed_forward(
    builder: StageBuilder,
    parts: LayerParts,
    variant: LayerVariant,
    source: Input,
    residual: Buffer | None,
    scale: float,
) -> Buffer:
    """Returns the output of the MLP and the experts, times `scale`, plus the residual."""
    mlp, moe = parts.mlp, parts.moe
    logits = times = inner = None
    if moe is not None:
        logits = builder.gemv(source, moe.router)
        if moe.shared_gate is not None:
            times = builder.gemv(source, moe.shared_gate, nonlinearity=Nonlinearity("sigmoid"))
    if mlp is not None:
        inner = read_mlp_inner(builder, mlp, source, times)
    if moe is not None and logits is not None:
        residual = read_experts(builder, moe, variant, source, logits, residual, scale)
    if mlp is not None and inner is not None:
        residual = builder.gemv(Input(inner), mlp.down, scale=scale, residual=residual)
    assert residual is not None
    return residual


def read_mlp_beside_experts(builder: StageBuilder, parts: LayerParts, variant: LayerVariant, hidden: Buffer) -> Buffer:
    """Returns the sum of Gemma 4's MLP and experts, which each have norms of their own, as has the router."""
    layer, mlp, moe = parts.module, parts.mlp, parts.moe
    assert mlp is not None
    assert moe is not None
    norm = builder.normed(hidden, moe.router.norm).norm
    assert norm is not None
    routed = Input(hidden, norm._replace(weight=moe.router.scale))
    logits = builder.gemv(routed, moe.router.proj, scale=moe.router.scalar_root_size)
    inner = read_mlp_inner(builder, mlp, builder.normed(hidden, parts.before_mlp))
    sparse = read_experts(builder, moe, variant, builder.normed(hidden, layer.pre_feedforward_layernorm_2), logits)
    dense = builder.gemv(Input(inner), mlp.down)
    sparse = builder.add(builder.normed(sparse, layer.post_feedforward_layernorm_2))
    return builder.add(builder.normed(dense, layer.post_feedforward_layernorm_1), sparse)


def read_mlp_inner(builder: StageBuilder, mlp: MlpParts, source: Input, times: Buffer | None = None) -> Buffer:
    """Returns the input of the down projection."""
    first, up = matrix_of(mlp.first), None if mlp.up is None else matrix_of(mlp.up)
    width = shape_of(matrix_of(mlp.down))[1]
    if up is None and shape_of(first)[0] == 2 * width:
        first, up = first._replace(rows=slice(0, width)), first._replace(rows=slice(width, 2 * width))
    return builder.gemv(source, first, up=up, nonlinearity=builder.probes.activation(mlp.activation), times=times)


def read_experts(
    builder: StageBuilder,
    moe: MoeParts,
    variant: LayerVariant,
    source: Input,
    logits: Buffer,
    residual: Buffer | None = None,
    scale: float = 1.0,
) -> Buffer:
    bias, factor = moe.setting("e_score_correction_bias"), moe.setting("routed_scaling_factor")
    if moe.groups > 1 and moe.setting("topk_group") != moe.groups:
        raise Refusal("its router picks among groups of experts")
    if moe.top_k == 1 and bias is not None:  # whose weight is 1, whichever way it is scored
        raise Refusal("its router picks one expert with a bias, and a few tokens do not show by which scores")
    router = Router(
        logits, moe.top_k, variant.router_normalizes, variant.router_sigmoid, bias,
        scale * (1.0 if factor is None else factor), moe.setting("per_expert_scale"),
    )  # fmt: skip
    both, down = (experts_matrix_of(moe.experts, name) for name in ("gate_up_proj", "down_proj"))
    rows, width = shape_of(down, logits.width)
    halves = slice(0, width), slice(width, 2 * width)
    gate, up = (
        both._replace(rows=each)
        for each in (halves if moe.experts.is_concatenated else (slice(0, None, 2), slice(1, None, 2)))
    )
    stage = ExpertsStage(
        out=Buffer(rows), input=source, router=router, gate=gate, up=up, down=down,
        nonlinearity=builder.probes.experts_gate(moe.experts), residual=residual,
    )  # fmt: skip
    return builder.emit(stage)
