"""Whether a model is a `Network`: it is read by its parts, and a shrunken copy must then compute the same."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.engines.decode.network import NO_WINDOW, DecoderLayer, Matrix, Network, logits_of
from megawatt.graph.guard import Guard
from megawatt.graph.monitor import monitoring
from megawatt.patch.base import is_plain
from megawatt.runtime.refusal import Refusal

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_WIDTH, _WINDOW = 24, 3
# Far apart, so that every frequency turns, and any scaling by position shows.
_POSITIONS = (0, 1, 7, 300, 9_000, 70_000)


def network_of(model: Any, guard: Guard) -> Network:
    """Raises Refusal if it is not one, or if any of the user's code runs in it. The guard takes in what runs."""
    try:
        network = _read(model)
        _check_layout(network)
        _probe(model, network, guard)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal("its parts are not those of a Llama") from error
    return network


def has_fixed_rotations(config: Any) -> bool:
    """Some kinds of rope change their frequencies with the length."""
    settings = getattr(config, "rope_parameters", None) or {}
    kinds = [str(each.get("rope_type")) for each in (settings, *settings.values()) if isinstance(each, dict)]
    return not any("dynamic" in kind or "longrope" in kind for kind in kinds)


def _read(model: Any) -> Network:
    body, config = model.model, model.config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(body.layers)
    window = getattr(config, "sliding_window", None) or NO_WINDOW
    windows = [min(window, NO_WINDOW) if kind == "sliding_attention" else NO_WINDOW for kind in kinds]
    if type(body.embed_tokens) is not nn.Embedding or body.embed_tokens.max_norm or not has_fixed_rotations(config):
        raise Refusal("its embedding is scaled, or its rope changes with the length")
    embedding, first = body.embed_tokens.weight, body.layers[0].self_attn

    def rotary(positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = body.rotary_emb(embedding, positions[None])
        return cos[0], sin[0]

    return Network(
        embedding, tuple(_layer(*pair) for pair in zip(body.layers, windows, strict=True)), body.norm.weight,
        _matrix(model.lm_head), first.head_dim, body.norm.variance_epsilon, first.scaling,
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
    return DecoderLayer._make((*map(_matrix, linears), *norms, window))


def _matrix(linear: Any) -> Matrix:
    if type(linear) is not nn.Linear:
        raise Refusal("a layer has an adapter, or is quantised")
    return Matrix(linear.weight, linear.bias)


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
    if len(shapes) > 1 or {getattr(x, "shape", None) for x in layers[0].norms[2:]} not in (
        {None},
        {(network.head_size,)},
    ):
        raise Refusal("its layers differ in size, or its q and k are not normed by head")


def _probe(model: Any, network: Network, guard: Guard) -> None:
    config = copy.deepcopy(model.config)
    config._attn_implementation_internal = "eager"
    generator, layer = torch.Generator().manual_seed(0), network.layers[0]
    group = len(layer.q.weight) // len(layer.k.weight)
    # In and out, by the layer's name.
    sizes = {"q_proj": (group * network.head_size, _WIDTH), "o_proj": (_WIDTH, group * network.head_size)}
    sizes |= dict.fromkeys(("k_proj", "v_proj"), (network.head_size, _WIDTH))
    sizes |= dict.fromkeys(("q_norm", "k_norm"), (network.head_size, _WIDTH))

    def drawn(owner: str, name: str, like: Tensor) -> Tensor:
        noise = torch.randn(sizes.get(owner, (_WIDTH, _WIDTH))[: like.ndim], generator=generator, dtype=torch.float64)
        # Large values and logits show a clip or a cap.
        gain = {"v_proj": 8.0, "o_proj": 0.1, "lm_head": 8.0}.get(owner, 0.7)
        return noise * gain * noise.shape[1] ** -0.5 if like.ndim == 2 else 0.3 * noise + (name == "weight")

    def shrunk(name: str, module: nn.Module) -> Any:
        double: Any = object.__new__(type(module))
        vars(double).update({key: x for key, x in vars(module).items() if key not in ("forward", "generate")})
        double._parameters = {key: x if x is None else drawn(name, key, x) for key, x in module._parameters.items()}
        double._buffers = {key: x if x is None else x.cpu() for key, x in module._buffers.items()}
        double._modules = {key: child and shrunk(key, child) for key, child in module._modules.items()}
        if "config" in vars(double):
            double.config = config
        if getattr(double, "padding_idx", None) is not None:
            double.padding_idx = None
        return double

    small = shrunk("", model)
    if getattr(config, "sliding_window", None):
        config.sliding_window = _WINDOW
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng([]):
        positions = torch.tensor(_POSITIONS)
        tokens, mask = torch.arange(len(positions)), torch.ones((1, len(positions)), dtype=torch.int64)
        with monitoring(guard, "none"):
            theirs = small(tokens[None], attention_mask=mask, position_ids=positions[None], use_cache=False).logits[0]
        ours = logits_of(_read(small), tokens, positions)
    if not (ours - theirs).norm() < 1e-4 * theirs.norm():
        raise Refusal("it has the parts of a Llama, and computes something else")
