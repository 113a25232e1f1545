"""The size that each known part has in the small copy.

The hidden size, the MLPs, the experts, the recurrent heads and the vocabulary shrink. Attention's heads do not.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from megawatt.patch.integrations.transformers.decoding.reader.matrices import experts_matrix_of, matrix_of, shape_of
from megawatt.patch.integrations.transformers.decoding.reader.noise import NoisePools
from megawatt.patch.integrations.transformers.decoding.reader.parts import (
    OUT_PROJECTIONS,
    LayerParts,
    ModelParts,
    MoeParts,
    find,
    require,
)
from megawatt.runtime.refusal import Refusal

HIDDEN, VOCABULARY = 24, 32
_INNER = 10
# Large values show a cap or a limit. The projection that follows takes the gain back, so no branch drowns another.
_INNER_GAIN, _HEAD_GAIN = 4.0, 30.0
_ATTENTION_INPUTS = "q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value"
_HEAD_NORMS = "q_norm", "k_norm", "v_norm", "q_layernorm", "k_layernorm"
_MORE_NORMS = (
    "post_per_layer_input_norm", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
)  # fmt: skip


class SmallLinear(NamedTuple):
    rows: int
    cols: int
    gain: float


class SmallSizes:
    """The size of each part in the small copy. No stage computes a part whose parameters are in none of the tables."""

    def __init__(self, parts: ModelParts, noise: NoisePools) -> None:
        self._noise = noise
        self.vocabulary, self._hidden = shape_of(matrix_of(parts.head))
        self.linears: dict[nn.Module, SmallLinear] = {parts.head: SmallLinear(VOCABULARY, HIDDEN, _HEAD_GAIN)}
        self.lengths: dict[nn.Module, dict[int, int]] = {}  # of a module's vectors, by their old lengths
        self.settings: dict[nn.Module, dict[str, Any]] = defaultdict(dict)  # attributes and tensors, by name
        self._add_ends(parts)
        for layer in parts.layers:
            self._add_layer(layer)

    def _add_ends(self, parts: ModelParts) -> None:
        body, per_layer = parts.body, find(parts.body, "embed_tokens_per_layer")
        self._add_hidden(parts.final_norm)
        for embedding in filter(None, (parts.embedding, parts.position_embedding, per_layer)):
            if not isinstance(embedding, nn.Embedding):
                raise Refusal(f"an embedding is wrapped in a {type(embedding).__module__}.{type(embedding).__name__}")
            width = embedding.weight.shape[1] if embedding is per_layer else HIDDEN
            self.settings[embedding] = {"weight": self._noise.draw((VOCABULARY, width), 1.0), "padding_idx": None}
        if per_layer is not None:
            self._add_projections([body.per_layer_model_projection], None)
            self.lengths[body.per_layer_projection_norm] = {}

    def _add_layer(self, layer: LayerParts) -> None:
        module, mixer = layer.module, layer.mixer
        norms = layer.before_mixer, layer.after_mixer, layer.before_mlp, layer.after_mlp
        self._add_hidden(module, *norms, *(find(module, name) for name in _MORE_NORMS))
        if layer.is_recurrent:
            self._add_delta_rule(mixer)
        else:
            self._add_projections([find(mixer, name) for name in _ATTENTION_INPUTS], require(mixer, *OUT_PROJECTIONS))
            self.lengths |= {each: {} for each in (mixer, *(find(mixer, name) for name in _HEAD_NORMS)) if each}
        if (mlp := layer.mlp) is not None:
            inner = shape_of(matrix_of(mlp.down))[1]
            self._add_projections([mlp.first, mlp.up], mlp.down, lambda size: size * _INNER // inner, _INNER_GAIN)
        if layer.moe is not None:
            self._add_experts(layer.moe)
        if hasattr(module, "per_layer_input_gate"):
            self._add_projections([module.per_layer_input_gate], module.per_layer_projection)

    def _add_hidden(self, *modules: Any) -> None:
        self.lengths |= {module: {self._hidden: HIDDEN} for module in modules if module is not None}

    def _add_projections(self, ins: list[Any], out: Any, size: Callable[[int], int] = int, gain: float = 1.0) -> None:
        """Adds projections from the hidden size, and the one back to it. `size` shrinks their other axis."""
        for layer in filter(None, ins):
            self.linears[layer] = SmallLinear(size(shape_of(matrix_of(layer))[0]), HIDDEN, gain)
        if out is not None:
            self.linears[out] = SmallLinear(HIDDEN, size(shape_of(matrix_of(out))[1]), gain**-2)

    def _add_delta_rule(self, mixer: Any) -> None:
        """Divides the numbers of heads by one factor and their widths by another, which keeps each ratio."""
        common = math.gcd(mixer.head_k_dim, mixer.head_v_dim)
        fewer, narrower = mixer.num_k_heads // math.gcd(mixer.num_k_heads, 2), common // math.gcd(common, 8)
        divisors = dict.fromkeys(("num_k_heads", "num_v_heads"), fewer)
        divisors |= dict.fromkeys(("head_k_dim", "head_v_dim"), narrower)
        divisors |= dict.fromkeys(("key_dim", "value_dim", "conv_dim"), fewer * narrower)
        sizes = {name: _divided(getattr(mixer, name), divisor) for name, divisor in divisors.items()}
        slow_decay = self._noise.draw((sizes["num_v_heads"],), 0.3, -1.5)  # so that earlier tokens matter
        taps = self._noise.draw((sizes["conv_dim"], *mixer.conv1d.weight.shape[1:]), 0.7)
        self.settings[mixer] = {**sizes, "A_log": slow_decay}
        self.settings[mixer.conv1d] = {"weight": taps, "groups": sizes["conv_dim"]}
        self.lengths[mixer] = {mixer.num_v_heads: sizes["num_v_heads"]}
        self.lengths[mixer.norm] = {mixer.head_v_dim: sizes["head_v_dim"]}
        wide = [find(mixer, name) for name in ("in_proj_qkvz", "in_proj_qkv", "in_proj_z")]
        self._add_projections(wide, mixer.out_proj, lambda size: _divided(size, fewer * narrower))
        gates = [find(mixer, name) for name in ("in_proj_ba", "in_proj_a", "in_proj_b")]
        self._add_projections(gates, None, lambda size: _divided(size, fewer))

    def _add_experts(self, moe: MoeParts) -> None:
        experts, logits = moe.experts, find(moe.router, "proj") or moe.router
        count = shape_of(matrix_of(logits))[0]
        inner = shape_of(experts_matrix_of(experts, "down_proj"), count)[1]
        first = shape_of(experts_matrix_of(experts, "gate_up_proj"), count)
        if count != experts.num_experts or first != (2 * inner, self._hidden):
            raise Refusal("the sizes of its router and its experts do not fit each other")
        fewer = min(count, moe.groups * max(2, math.ceil((moe.top_k + 3) / moe.groups)))
        self._add_hidden(moe.block, moe.router, find(moe.router, "norm"))
        self._add_projections([moe.shared_gate], None)
        self.linears[logits] = SmallLinear(fewer, HIDDEN, 1.0)
        for owner in (moe.block, moe.router, experts):
            counts = (name for name in ("num_experts", "n_routed_experts") if vars(owner).get(name) == count)
            vectors = (
                name for name in ("e_score_correction_bias", "per_expert_scale") if find(owner, name) is not None
            )
            self.settings[owner] |= dict.fromkeys(counts, fewer)
            self.settings[owner] |= {name: self._noise.draw((fewer,), 0.3, 1.0) for name in vectors}
        gate_up, down = SmallLinear(2 * _INNER, HIDDEN, _INNER_GAIN), SmallLinear(HIDDEN, _INNER, _INNER_GAIN**-2)
        for name, (rows, cols, gain) in (("gate_up_proj", gate_up), ("down_proj", down)):
            self.settings[experts][name] = self._noise.matrix((fewer, rows, cols), gain, experts.is_transposed)
            if experts.has_bias:
                self.settings[experts][f"{name}_bias"] = self._noise.draw((fewer, rows), 0.3)


def _divided(size: int, divisor: int) -> int:
    if size % divisor:
        raise Refusal("the sizes of its recurrent layer do not fit each other")
    return size // divisor
