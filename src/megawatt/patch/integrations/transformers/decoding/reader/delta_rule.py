"""Reads a Gated DeltaNet, up to its output projection."""

from typing import Any

from megawatt.engines.decode.megakernel.stages import Buffer, DeltaRuleStage, Heads, Input
from megawatt.patch.integrations.transformers.decoding.reader.builder import StageBuilder


def read_delta_rule(builder: StageBuilder, module: Any, source: Input) -> DeltaRuleStage:
    """Emits the projections, and returns the stage that follows them."""
    k_heads, v_heads, k_width, v_width = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
    if hasattr(module, "in_proj_qkvz"):  # all that belongs to one key head lies together
        gates, out = builder.gemv(source, module.in_proj_ba), builder.gemv(source, module.in_proj_qkvz)
        group, stride = v_heads // k_heads, out.width // k_heads
        b, a = (Heads(gates, v_heads, 1, at * group, 2 * group, group) for at in range(2))
        q, k = (Heads(out, k_heads, k_width, at * k_width, stride) for at in range(2))
        v, z = (Heads(out, v_heads, v_width, 2 * k_width + at * group * v_width, stride, group) for at in range(2))
    else:
        a, b = (Heads(builder.gemv(source, layer), v_heads, 1) for layer in (module.in_proj_a, module.in_proj_b))
        out = builder.gemv(source, module.in_proj_qkv)
        q, k = (Heads(out, k_heads, k_width, at * k_heads * k_width) for at in range(2))
        v = Heads(out, v_heads, v_width, 2 * k_heads * k_width)
        z = Heads(builder.gemv(source, module.in_proj_z), v_heads, v_width)
    return DeltaRuleStage(
        out=Buffer(v_heads * v_width), layer=module.layer_idx, q=q, k=k, v=v, z=z, a=a, b=b,
        conv_weight=module.conv1d.weight.detach().squeeze(1), a_log=module.A_log, dt_bias=module.dt_bias,
        norm=builder.probes.norm(module.norm, builder.probes.small(module).head_v_dim, is_gated=True),
    )  # fmt: skip
