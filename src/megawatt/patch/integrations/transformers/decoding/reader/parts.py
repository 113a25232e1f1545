"""Finds the parts of a language model, by the names that transformers gives them in one family or another."""

from typing import Any, NamedTuple

from torch import nn

from megawatt.graph.proxy import target_of
from megawatt.runtime.refusal import Refusal

SLIDING = "sliding_attention"
_LAYER_TYPES = ("full_attention", SLIDING, "linear_attention")
OUT_PROJECTIONS = ("o_proj", "out_proj", "dense", "c_proj")


class MlpParts(NamedTuple):
    first: Any  # the gate; without `up`, the one projection, or the gate and up as one
    up: Any
    down: Any
    activation: Any


class MoeParts(NamedTuple):
    block: Any
    router: Any
    experts: Any
    shared_gate: Any

    def setting(self, *names: str) -> Any:
        """Returns an attribute that some families keep on the router, and others on the block."""
        found = find(self.router, *names)
        return find(self.block, *names) if found is None else found

    @property
    def top_k(self) -> int:
        return int(self.setting("top_k") or self.router.config.top_k_experts)

    @property
    def groups(self) -> int:
        return int(self.setting("num_group", "n_group") or 1)


class LayerParts(NamedTuple):
    module: Any
    layer_type: str
    mixer: Any  # attention or Gated DeltaNet
    mlp: MlpParts | None  # the shared expert, if there are experts
    moe: MoeParts | None
    before_mixer: Any  # these four are norms, or None
    after_mixer: Any
    before_mlp: Any
    after_mlp: Any

    @property
    def is_recurrent(self) -> bool:
        return hasattr(self.mixer, "A_log")


class ModelParts(NamedTuple):
    root: Any
    body: Any  # the module that holds the layers
    config: Any  # of the text
    embedding: Any
    position_embedding: Any
    rotary: Any
    layers: list[LayerParts]
    final_norm: Any
    head: Any


def parts_of(model: Any) -> ModelParts:
    embedding = model.get_input_embeddings()
    owners = (module for module in model.modules() if any(child is embedding for child in module.children()))
    body = next((module for module in owners if isinstance(find(module, "layers", "h"), nn.ModuleList)), None)
    if body is None or (head := model.get_output_embeddings()) is None:
        raise Refusal("it is not an embedding, a list of layers and a head")
    config, modules = target_of(body.config), list(find(body, "layers", "h"))
    types = _layer_types(config, len(modules))
    layers = [_layer_parts(module, types[at]) for at, module in enumerate(modules)]
    slots = [require(layer.mixer, "layer_idx") for layer in layers]
    if len(set(slots)) < len(slots) or [types[slot] for slot in slots] != types[: len(slots)]:
        raise Refusal("its layers have been repeated or moved, and their places in the cache have not")
    final_norm = require(body, "norm", "ln_f", "final_layer_norm", "final_layernorm")
    return ModelParts(
        model, body, config, embedding, find(body, "wpe"), find(body, "rotary_emb"), layers, final_norm, head
    )


def find(owner: Any, *names: str) -> Any:
    """Returns the first of the named attributes that is there and is not None."""
    return next((value for name in names if (value := getattr(owner, name, None)) is not None), None)


def require(owner: Any, *names: str) -> Any:
    if (value := find(owner, *names)) is None:
        raise Refusal(f"no stage computes its {type(owner).__name__}, which has no {names[0]}")
    return value


def _layer_types(config: Any, count: int) -> list[str]:
    """Returns each layer's type, as the stock cache decides it."""
    types = getattr(config, "layer_types", None)
    if not types:
        others = "chunked_attention" if getattr(config, "attention_chunk_size", None) else "full_attention"
        types = [SLIDING if getattr(config, "sliding_window", None) else others] * max(count, config.num_hidden_layers)
    if unknown := [each for each in types if each not in _LAYER_TYPES]:
        raise Refusal(f"no stage computes its layers of type {unknown[0]}")
    return list(types)


def _layer_parts(layer: Any, layer_type: str) -> LayerParts:
    mixer = require(layer, "self_attn", "linear_attn", "attention", "attn", "mamba", "mixer")
    if hasattr(mixer, "A_log") and find(mixer, "in_proj_qkvz", "in_proj_qkv") is None:
        raise Refusal(f"no stage computes the recurrence of its {type(mixer).__name__}")
    if hasattr(mixer, "kv_b_proj"):
        raise Refusal("no stage computes latent attention")
    mlp, moe = _feed_forward_parts(layer)
    before_mixer, before_mlp = find(layer, "input_layernorm", "ln_1"), find(layer, "pre_feedforward_layernorm", "ln_2")
    after_mixer, after_mlp = find(layer, "post_self_attn_layernorm"), find(layer, "post_feedforward_layernorm")
    # This name is for the MLP's input in Llama, and for attention's output in Gemma 2 and Olmo 2.
    if (between := find(layer, "post_attention_layernorm")) is not None:
        if before_mixer is not None and before_mlp is None:
            before_mlp = between
        else:
            after_mixer = between
    after_mlp = after_mlp or find(layer, "post_mlp_layernorm")
    return LayerParts(layer, layer_type, mixer, mlp, moe, before_mixer, after_mixer, before_mlp, after_mlp)


def _feed_forward_parts(layer: Any) -> tuple[MlpParts | None, MoeParts | None]:
    block = require(layer, "mlp", "block_sparse_moe", "feed_forward", "shared_mlp")
    if hasattr(layer, "experts"):  # Gemma 4 has them beside its MLP
        return _mlp_parts(block), _moe_parts(layer)
    if not hasattr(block, "experts"):
        return _mlp_parts(block), None
    shared = find(block, "shared_expert", "shared_experts", "shared_mlp") or find(layer, "shared_mlp")
    return None if shared is None else _mlp_parts(shared), _moe_parts(block)


def _mlp_parts(mlp: Any) -> MlpParts:
    first = require(mlp, "gate_proj", "gate_up_proj", "up_proj", "c_fc", "fc1", "dense_h_to_4h", "input_linear")
    down = require(mlp, "down_proj", "c_proj", "fc2", "dense_4h_to_h", "output_linear")
    up = find(mlp, "up_proj")
    return MlpParts(
        first, None if up is first else up, down, require(mlp, "act_fn", "activation_fn", "act", "activation")
    )


def _moe_parts(block: Any) -> MoeParts:
    router, experts = require(block, "gate", "router"), block.experts
    if hasattr(experts, "base_layer") or hasattr(router, "parameter_name"):
        raise Refusal("its experts or their router have an adapter")
    if not vars(experts).get("has_gate"):
        raise Refusal("its experts are not gated MLPs on the experts interface of transformers")
    return MoeParts(block, router, experts, find(block, "shared_expert_gate"))
