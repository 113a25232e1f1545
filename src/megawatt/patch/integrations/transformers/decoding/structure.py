"""Recognises a model as a `Network` by its modules, and checks that a shrunken copy computes the same logits."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.engines.decode.network import NO_WINDOW, DecoderLayer, LinearWeights, Network, reference_logits
from megawatt.graph.guard import Guard
from megawatt.graph.monitor import monitoring
from megawatt.patch.base import is_plain
from megawatt.runtime.refusal import Refusal

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_PROBE_WIDTH, _PROBE_WINDOW = 24, 3
# Far apart, so that every RoPE frequency matters, and any scaling by position shows.
_PROBE_POSITIONS = (0, 1, 7, 300, 9_000, 70_000)


def network_of(model: Any, guard: Guard) -> Network:
    """Returns the model as a `Network`, and adds the code that runs in it to the guard.

    Raises Refusal if it is not one, or if any of the user's code runs in it.
    """
    try:
        network = _extract(model)
        _check_layout(network)
        _check_numerically(model, network, guard)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal("its parts are not those of a Llama") from error
    return network


def has_static_rope(config: Any) -> bool:
    """Returns whether the RoPE frequencies are independent of the sequence length, as some kinds' are not."""
    settings = getattr(config, "rope_parameters", None) or {}
    kinds = [str(each.get("rope_type")) for each in (settings, *settings.values()) if isinstance(each, dict)]
    return not any("dynamic" in kind or "longrope" in kind for kind in kinds)


def _extract(model: Any) -> Network:
    body, config = model.model, model.config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(body.layers)
    window = getattr(config, "sliding_window", None) or NO_WINDOW
    windows = [min(window, NO_WINDOW) if kind == "sliding_attention" else NO_WINDOW for kind in kinds]
    if type(body.embed_tokens) is not nn.Embedding or body.embed_tokens.max_norm or not has_static_rope(config):
        raise Refusal("its embedding is scaled, or its rope changes with the length")
    embedding, first = body.embed_tokens.weight, body.layers[0].self_attn

    def rotary(positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = body.rotary_emb(embedding, positions[None])
        return cos[0], sin[0]

    return Network(
        embedding, tuple(_layer(*pair) for pair in zip(body.layers, windows, strict=True)), body.norm.weight,
        _linear_weights(model.lm_head), first.head_dim, body.norm.variance_epsilon, first.scaling,
        _ACTIVATIONS[config.hidden_act], rotary,
    )  # fmt: skip


def _layer(layer: Any, window: int) -> DecoderLayer:
    attention, mlp = layer.self_attn, layer.mlp
    linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    linears += mlp.gate_proj, mlp.up_proj, mlp.down_proj  # type: ignore[assignment]
    head_norms = [
        getattr(attention, name).weight if hasattr(attention, name) else None for name in ("q_norm", "k_norm")
    ]
    norms = layer.input_layernorm.weight, layer.post_attention_layernorm.weight, *head_norms
    return DecoderLayer._make((*map(_linear_weights, linears), *norms, window))


def _linear_weights(linear: nn.Module) -> LinearWeights:
    if type(linear) is not nn.Linear:
        raise Refusal("a layer has an adapter, or is quantised")
    return LinearWeights(linear.weight, linear.bias)


def _check_layout(network: Network) -> None:
    first, layers = network.embedding, network.layers
    norms = [norm for layer in layers for norm in layer.norms]
    for x in (first, network.norm, *norms, *(x for matrix in network.matrices() for x in matrix)):
        if x is not None and not (is_plain(x) and (x.dtype, x.device) == (first.dtype, first.device)):
            raise Refusal("its weights differ in dtype or device")
        if x is not None and (not x.is_contiguous() or x.data_ptr() % 16):
            raise Refusal("a weight is not contiguous, or not aligned")
    shapes = {
        tuple(getattr(x, "shape", None) for x in (*(m.weight for m in each.matrices), *each.norms)) for each in layers
    }
    qk_norm_shapes = {getattr(x, "shape", None) for x in (layers[0].q_norm, layers[0].k_norm)}
    if len(shapes) > 1 or qk_norm_shapes not in ({None}, {(network.head_dim,)}):
        raise Refusal("its layers differ in size, or its q and k are not normed by head")


def _check_numerically(model: Any, network: Network, guard: Guard) -> None:
    config = copy.deepcopy(model.config)
    config._attn_implementation_internal = "eager"
    generator, layer = torch.Generator().manual_seed(0), network.layers[0]
    group = len(layer.q.weight) // len(layer.k.weight)
    # [out, in], by the module's name.
    sizes = {"q_proj": (group * network.head_dim, _PROBE_WIDTH), "o_proj": (_PROBE_WIDTH, group * network.head_dim)}
    sizes |= dict.fromkeys(("k_proj", "v_proj"), (network.head_dim, _PROBE_WIDTH))
    sizes |= dict.fromkeys(("q_norm", "k_norm"), (network.head_dim, _PROBE_WIDTH))

    def random_parameter(owner: str, name: str, like: Tensor) -> Tensor:
        noise = torch.randn(
            sizes.get(owner, (_PROBE_WIDTH, _PROBE_WIDTH))[: like.ndim], generator=generator, dtype=torch.float64
        )
        # Large values and logits show a clip or a cap.
        gain = {"v_proj": 8.0, "o_proj": 0.1, "lm_head": 8.0}.get(owner, 0.7)
        return noise * gain * noise.shape[1] ** -0.5 if like.ndim == 2 else 0.3 * noise + (name == "weight")

    def shrink(name: str, module: nn.Module) -> Any:
        clone: Any = object.__new__(type(module))
        vars(clone).update({key: x for key, x in vars(module).items() if key not in ("forward", "generate")})
        clone._parameters = {
            key: x if x is None else random_parameter(name, key, x) for key, x in module._parameters.items()
        }
        clone._buffers = {key: x if x is None else x.cpu() for key, x in module._buffers.items()}
        clone._modules = {key: child and shrink(key, child) for key, child in module._modules.items()}
        if "config" in vars(clone):
            clone.config = config
        if getattr(clone, "padding_idx", None) is not None:
            clone.padding_idx = None
        return clone

    small = shrink("", model)
    if getattr(config, "sliding_window", None):
        config.sliding_window = _PROBE_WINDOW
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng([]):
        positions = torch.tensor(_PROBE_POSITIONS)
        tokens, mask = torch.arange(len(positions)), torch.ones((1, len(positions)), dtype=torch.int64)
        with monitoring(guard, "none"):
            theirs = small(tokens[None], attention_mask=mask, position_ids=positions[None], use_cache=False).logits[0]
        ours = reference_logits(_extract(small), tokens, positions)
    if not (ours - theirs).norm() < 1e-4 * theirs.norm():
        raise Refusal("it has the parts of a Llama, and computes something else")
