"""Gated DeltaNet between its projections: the convolution, the recurrence and the gated norm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import (
    CONSUMER_WARPS,
    FLOATS,
    Fields,
    Lowering,
    StepState,
    expect,
    require,
)
from megawatt.engines.decode.megakernel.stages.base import Heads, Norm, Stage, TwinRun
from megawatt.ops.causal_conv.reference import causal_conv1d
from megawatt.ops.recurrence.reference import gated_delta_rule


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaRuleStage(Stage):
    mixes_tokens = True

    layer: int  # in the cache
    q: Heads
    k: Heads
    v: Heads
    z: Heads  # the output is multiplied by its SiLU, after the norm
    a: Heads  # of width 1: the decay is exp(-exp(a_log) * softplus(a + dt_bias))
    b: Heads  # of width 1: beta is its sigmoid
    conv_weight: Tensor  # [channels, taps], for all of q, then k, then v; SiLU follows
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm  # of each head

    def twin(self, run: TwinRun) -> Tensor:
        parts = self.q, self.k, self.v
        inputs = torch.cat([part.read(run).flatten(1) for part in parts], 1)[None]
        mixed = causal_conv1d(inputs, self.conv_weight.to(inputs), activation="silu")
        assert isinstance(mixed, Tensor)
        pieces = mixed.split([part.heads * part.width for part in parts], 2)
        q, k, v = (x.unflatten(2, (part.heads, part.width)) for x, part in zip(pieces, parts, strict=True))
        a, b = (each.read(run)[None, :, :, 0] for each in (self.a, self.b))
        g = -self.a_log.to(a).exp() * F.softplus(a + self.dt_bias.to(a))
        out = gated_delta_rule(q, k, v, g, b.sigmoid(), normalize_qk=True)
        assert isinstance(out, Tensor)
        return (self.norm.apply(out[0]) * F.silu(self.z.read(run))).flatten(1)

    def lower(self, lowering: Lowering) -> Fields:
        k, v, (channels, taps) = self.k, self.v, self.conv_weight.shape
        fits = k.width % 8 == 0 and v.width % 16 == 0 and max(k.width, v.width) <= 128
        require(fits, f"it takes no recurrent state of {k.width} x {v.width}")
        require(taps <= 8 and self.norm.bias is None and not self.norm.centers, "its recurrent layers have other parts")
        group, tokens = v.heads // k.heads, lowering.columns // lowering.rows
        lowering.at_least(scratch_bytes=4 * (tokens * (2 * k.width + group * v.width) + 2 * CONSUMER_WARPS * v.width))

        def tails(state: StepState) -> Tensor:
            x = state.cache.tails[self.layer]
            return expect(x, lowering.dtype, channels, taps if x.shape[-1] == taps else taps - 1)

        def states(state: StepState) -> Tensor:
            return expect(state.cache.states[self.layer], torch.float32, v.heads, k.width, v.width)

        return {
            "first_block": lowering.first_block(lowering.rows * k.heads),
            "out": lowering.output(self.out),
            **{name: getattr(self, name).lower(lowering) for name in "qkvzab"},
            "key_heads": k.heads, "group": group, "taps": taps,
            "eps": float(self.norm.eps), "offset": float(self.norm.offset),
            "norm_weight": lowering.tensor(self.norm.weight, *FLOATS),
            **{name: lowering.tensor(getattr(self, name), *FLOATS) for name in ("conv_weight", "a_log", "dt_bias")},
            "tails": lowering.late_address(tails),
            "kept": lowering.late_integer(lambda state: tails(state).shape[-1]),
            "states": lowering.late_address(states),
            "history": lowering.late_integer(lambda state: state.cache.history),
            "rows": lowering.late_integer(lambda state: len(state.cache.lengths)),
        }  # fmt: skip
