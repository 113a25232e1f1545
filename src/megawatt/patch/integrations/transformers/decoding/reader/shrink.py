"""A small float64 copy of a model on the CPU: its classes and settings, with random parameters.

The hidden size, the MLPs, the experts, the recurrent heads, the vocabulary and the window shrink. Every layer is kept,
and so are attention's heads, the ropes, and every scale.
"""

import copy
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.graph.guard import target_of
from megawatt.patch.base import is_plain, why_not_bypassed
from megawatt.patch.integrations.layers import is_adapted
from megawatt.patch.integrations.transformers.decoding.reader.clone import bare_clone
from megawatt.patch.integrations.transformers.decoding.reader.matrices import (
    experts_matrix_of,
    is_transposed,
    matrix_of,
    shape_of,
)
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
_INNER, _WINDOW, _CLIP = 10, 3, 1.0
# Large values show a cap or a limit. The projection that follows takes the gain back, so no branch drowns another.
_INNER_GAIN, _HEAD_GAIN = 4.0, 30.0
_PER_LAYER_NORMS = (
    "post_per_layer_input_norm", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
)  # fmt: skip


class SmallCopy(NamedTuple):
    model: Any
    copies: dict[nn.Module, nn.Module]  # by the model's own module
    special_tokens: int  # those that the config names have the first ids


def shrink(parts: ModelParts) -> SmallCopy:
    """Raises Refusal if a part is hooked or wrapped, or if the decoder has parameters in an unknown part."""
    shrinker = _Shrinker(parts)
    model = shrinker.copy_of(parts.root, "", False)
    return SmallCopy(model, shrinker.copies, len(shrinker.token_ids))


class _Noise:
    """Random tensors, as views of one pool for each scale, since drawing them all would take most of the time."""

    def __init__(self) -> None:
        self._generator, self._count = torch.Generator().manual_seed(0), 0
        self._pools: dict[tuple[float, float], Tensor] = {}

    def draw(self, shape: tuple[int, ...], std: float, mean: float = 0.0) -> Tensor:
        size, spare = math.prod(shape), 4099
        if (pool := self._pools.get((std, mean))) is None or len(pool) < size + spare:
            pool = torch.randn(size + spare, generator=self._generator, dtype=torch.float32).double() * std + mean
            self._pools[std, mean] = pool
        self._count += 1
        return pool.narrow(0, self._count * 61 % spare, size).view(shape)

    def matrix(self, shape: tuple[int, ...], gain: float, transposed: bool = False) -> Tensor:
        """Returns weights [..., out, in], or their transposes."""
        *rest, rows, cols = shape
        return self.draw((*rest, cols, rows) if transposed else shape, gain * cols**-0.5)


class _Shrinker:
    def __init__(self, parts: ModelParts) -> None:
        self._parts, self._noise = parts, _Noise()
        self._hidden, self._vocabulary = shape_of(matrix_of(parts.head))[::-1]
        self.copies: dict[nn.Module, nn.Module] = {}
        self.token_ids: dict[int, int] = {}
        self._configs: dict[int, Any] = {}
        self._memo: dict[int, Any] = {}
        self._path = {module for module in parts.root.modules() if module is parts.root}
        self._add_path(parts.root)
        # The plan: each linear layer's [out, in] and gain; the new sizes in other parts; and attributes to set.
        self._linears: dict[nn.Module, tuple[int, int, float]] = {parts.head: (VOCABULARY, HIDDEN, _HEAD_GAIN)}
        self._sizes: dict[nn.Module, dict[int, int]] = {}
        self._settings: dict[nn.Module, dict[str, Any]] = {}
        self._plan_ends()
        for layer in parts.layers:
            self._plan_layer(layer)

    def copy_of(self, module: Any, path: str, is_in_body: bool) -> Any:
        is_in_body = is_in_body or module is self._parts.body
        if module in self._linears:
            clone = self._linear(module, path, *self._linears[module])
        elif not is_in_body and module not in self._path and next(module.parameters(), None) is not None:
            return nn.Module()  # an encoder of images or sound, which text must not reach
        else:
            clone = self._clone(module, path)
            self._fill(clone, module, path)
            for name, child in module._modules.items():
                clone._modules[name] = None if child is None else self.copy_of(child, f"{path}.{name}", is_in_body)
        self.copies[module] = clone
        return clone

    def _add_path(self, module: nn.Module) -> bool:
        """Notes the modules between the root and the body."""
        if module is self._parts.body or any(map(self._add_path, module.children())):
            self._path.add(module)
        return module in self._path

    def _plan_ends(self) -> None:
        parts, body = self._parts, self._parts.body
        self._plan_hidden(body, parts.final_norm)
        for embedding in filter(
            None, (parts.embedding, parts.position_embedding, find(body, "embed_tokens_per_layer"))
        ):
            if not isinstance(embedding, nn.Embedding):
                raise Refusal(f"an embedding is wrapped in a {type(embedding).__module__}.{type(embedding).__name__}")
            width = embedding.weight.shape[1] if embedding is find(body, "embed_tokens_per_layer") else HIDDEN
            self._settings[embedding] = {"weight": self._noise.draw((VOCABULARY, width), 1.0), "padding_idx": None}
        if (projection := find(body, "per_layer_model_projection")) is not None:
            self._plan_projections([projection], None)
            self._sizes[body.per_layer_projection_norm] = {}

    def _plan_layer(self, layer: LayerParts) -> None:
        module, mixer = layer.module, layer.mixer
        norms = layer.before_mixer, layer.after_mixer, layer.before_mlp, layer.after_mlp
        self._plan_hidden(module, *norms, *(find(module, name) for name in _PER_LAYER_NORMS))
        if layer.is_recurrent:
            self._plan_delta_rule(mixer)
        else:
            names = "q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value"
            self._plan_projections([find(mixer, name) for name in names], require(mixer, *OUT_PROJECTIONS))
            for name in ("q_norm", "k_norm", "v_norm", "q_layernorm", "k_layernorm"):
                self._sizes[find(mixer, name)] = {}
            self._sizes[mixer] = {}
        if (mlp := layer.mlp) is not None:
            inner = shape_of(matrix_of(mlp.down))[1]
            self._plan_projections([mlp.first, mlp.up], mlp.down, lambda size: size * _INNER // inner, _INNER_GAIN)
        if layer.moe is not None:
            self._plan_experts(layer.moe)
        if hasattr(module, "per_layer_input_gate"):
            self._plan_projections([module.per_layer_input_gate], module.per_layer_projection)

    def _plan_hidden(self, *modules: Any) -> None:
        self._sizes.update(dict.fromkeys(modules, {self._hidden: HIDDEN}))  # noqa: RUF024

    def _plan_projections(self, ins: list[Any], out: Any, size: Callable[[int], int] = int, gain: float = 1.0) -> None:
        """Plans projections from the hidden size, and the one back to it. `size` shrinks their other axis."""
        for layer in filter(None, ins):
            self._linears[layer] = size(shape_of(matrix_of(layer))[0]), HIDDEN, gain
        if out is not None:
            self._linears[out] = HIDDEN, size(shape_of(matrix_of(out))[1]), gain**-2

    def _plan_delta_rule(self, mixer: Any) -> None:
        """Divides the numbers of heads by one factor and their widths by another, which keeps each ratio."""
        common = math.gcd(mixer.head_k_dim, mixer.head_v_dim)
        fewer, narrower = mixer.num_k_heads // math.gcd(mixer.num_k_heads, 2), common // math.gcd(common, 8)
        divisors = dict.fromkeys(("num_k_heads", "num_v_heads"), fewer)
        divisors |= dict.fromkeys(("head_k_dim", "head_v_dim"), narrower)
        divisors |= dict.fromkeys(("key_dim", "value_dim", "conv_dim"), fewer * narrower)
        sizes = {name: _divided(getattr(mixer, name), divisor) for name, divisor in divisors.items()}
        self._settings[mixer], self._sizes[mixer] = sizes, {mixer.num_v_heads: sizes["num_v_heads"]}
        self._sizes[mixer.norm] = {mixer.head_v_dim: sizes["head_v_dim"]}
        self._sizes[mixer.conv1d] = {mixer.conv_dim: sizes["conv_dim"]}
        wide = [find(mixer, name) for name in ("in_proj_qkvz", "in_proj_qkv", "in_proj_z")]
        self._plan_projections(wide, mixer.out_proj, lambda size: _divided(size, fewer * narrower))
        gates = [find(mixer, name) for name in ("in_proj_ba", "in_proj_a", "in_proj_b")]
        self._plan_projections(gates, None, lambda size: _divided(size, fewer))
        # A slow decay, so that earlier tokens matter.
        self._settings[mixer]["A_log"] = self._noise.draw((sizes["num_v_heads"],), 0.3, -1.5)

    def _plan_experts(self, moe: MoeParts) -> None:
        router, experts = moe.router, moe.experts
        linear = find(router, "proj") or router
        count = shape_of(matrix_of(linear))[0]
        if count != experts.num_experts:
            raise Refusal("its router has other outputs than its experts")
        top_k = find(router, "top_k") or find(moe.block, "top_k") or require(self._parts.config, "top_k_experts")
        groups = find(router, "num_group", "n_group") or find(moe.block, "num_group", "n_group") or 1
        fewer = min(count, groups * max(2, math.ceil((top_k + 3) / groups)))
        for owner in (moe.block, router, experts):
            self._sizes[owner] = {count: fewer, self._hidden: HIDDEN}
            names = [name for name in ("num_experts", "n_routed_experts") if vars(owner).get(name) == count]
            self._settings[owner] = dict.fromkeys(names, fewer)
            for name in ("e_score_correction_bias", "per_expert_scale"):
                if find(owner, name) is not None:
                    self._settings[owner][name] = self._noise.draw((fewer,), 0.3, 1.0)
        self._plan_hidden(find(router, "norm"))
        self._plan_projections([moe.shared_gate], None)
        self._linears[linear] = fewer, HIDDEN, 1.0
        inner = shape_of(experts_matrix_of(experts, "down_proj"), count)[1]
        if shape_of(experts_matrix_of(experts, "gate_up_proj"), count) != (2 * inner, self._hidden):
            raise Refusal("its experts' projections do not fit each other")
        for name, rows, cols, gain in (
            ("gate_up_proj", 2 * _INNER, HIDDEN, _INNER_GAIN),
            ("down_proj", HIDDEN, _INNER, _INNER_GAIN**-2),
        ):
            self._settings[experts][name] = self._noise.matrix((fewer, rows, cols), gain, experts.is_transposed)
            if experts.has_bias:
                self._settings[experts][f"{name}_bias"] = self._noise.draw((fewer, rows), 0.3)

    def _clone(self, module: Any, path: str) -> Any:
        if (state := why_not_bypassed(module)) is not None:
            raise Refusal(f"{f'its part {path[1:]}' if path else 'it'} is {state}")
        clone = bare_clone(module)
        own = vars(clone)
        for name in ("config", "text_config"):
            if name in own:
                own[name] = self._config(target_of(own[name]))
        if "gradient_checkpointing" in own:
            own["gradient_checkpointing"] = False
        return clone

    def _fill(self, clone: Any, module: Any, path: str) -> None:
        """Gives the clone its sizes and tensors."""
        own, sizes, settings = vars(clone), self._sizes.get(module), self._settings.get(module, {})
        for name in ("hidden_size", "hidden_dim", "groups"):
            if sizes and type(own.get(name)) is int and module is not self._parts.body:
                own[name] = (
                    HIDDEN if own[name] == self._hidden and name != "groups" else sizes.get(own[name], own[name])
                )
        if sizes and "normalized_shape" in own:
            own["normalized_shape"] = tuple(sizes.get(size, size) for size in own["normalized_shape"])
        for tensors in (clone._parameters, clone._buffers):
            for name, x in tensors.items():
                if x is None or name in settings:
                    continue
                if module is self._parts.rotary or name == "embed_scale":
                    tensors[name] = x.to("cpu", copy=True)
                elif not x.is_floating_point():
                    tensors[name] = None
                elif sizes is None or not is_plain(x) or (x.ndim > 1 and not isinstance(module, nn.Conv1d)):
                    raise Refusal(f"no stage computes with its {f'{path}.{name}'[1:]}")
                else:
                    shape = (sizes.get(len(x), len(x)), *x.shape[1:]) if x.ndim else ()
                    tensors[name] = self._noise.draw(shape, 0.3, 1.0 if x.ndim == 1 and name != "bias" else 0.0)
        for name, value in settings.items():
            (clone._parameters if name in clone._parameters else clone._buffers if name in clone._buffers else own)[
                name
            ] = value

    def _linear(self, layer: Any, path: str, rows: int, cols: int, gain: float) -> Any:
        matrix = matrix_of(layer)
        if is_adapted(layer):
            return self._adapted(layer, path, rows, cols, gain)
        is_dense = isinstance(matrix.weight, Tensor)
        clone = self._clone(layer, path) if is_dense else nn.Linear(1, 1, device="meta")
        tensors = {"weight": self._noise.matrix((rows, cols), gain, is_transposed(layer))}
        tensors["bias"] = None if matrix.bias is None else self._noise.draw((rows,), 0.3)  # type: ignore[assignment]
        if is_dense:
            self._settings[layer] = (
                self._settings.get(layer, {}) | tensors | ({"nf": rows} if is_transposed(layer) else {})
            )
            self._fill(clone, layer, path)
        else:
            clone._parameters.update(tensors)
        return clone

    def _adapted(self, layer: Any, path: str, rows: int, cols: int, gain: float) -> Any:
        """Copies a LoRA layer, without its dropout and with factors that add about as much as the base layer."""
        self._linears[layer.base_layer] = rows, cols, gain
        for name, a in layer.lora_A.items():
            self._linears[a] = 2, cols, 1.0
            self._linears[layer.lora_B[name]] = rows, 2, gain / max(abs(layer.scaling[name]), 1.0)
        clone = self._clone(layer, path)
        for name, child in layer._modules.items():
            is_unused = name == "lora_magnitude_vector"
            clone._modules[name] = nn.ModuleDict() if is_unused else self.copy_of(child, f"{path}.{name}", True)
        clone.lora_dropout.eval()
        return clone

    def _config(self, config: Any) -> Any:
        if id(config) not in self._configs:
            small = self._configs[id(config)] = copy.deepcopy(config, self._memo)
            own = vars(small)
            is_eager = own.get("_experts_implementation_internal") in (None, "eager")
            own["_experts_implementation_internal"] = "eager" if is_eager else "batched_mm"  # which takes float64
            own["_attn_implementation_internal"] = "eager"
            for name, value in own.items():
                if name in ("sliding_window", "clip_qkv") and value:
                    own[name] = _WINDOW if name == "sliding_window" else _CLIP
                elif name.lstrip("_").startswith("output_") and value is True:
                    own[name] = False
                elif type(value) is int and re.search("token_(id|index)$", name) and 0 <= value < self._vocabulary:
                    own[name] = self.token_ids.setdefault(value, len(self.token_ids))
        return self._configs[id(config)]


def _divided(size: int, divisor: int) -> int:
    if size % divisor:
        raise Refusal("the sizes of its recurrent layer do not fit each other")
    return size // divisor
