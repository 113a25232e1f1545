"""Reads a language model of transformers as a `Network` over its own tensors, and proves that reading on the CPU."""

import contextlib
import functools
import sys
from typing import Any

import torch

from megawatt.engines.decode.megakernel.network import Network
from megawatt.engines.decode.megakernel.stages import RopeTables
from megawatt.graph.guard import Guard
from megawatt.graph.origin import is_library
from megawatt.patch.integrations.transformers.decoding.reader.builder import StageBuilder
from megawatt.patch.integrations.transformers.decoding.reader.ends import read_embedding, read_head
from megawatt.patch.integrations.transformers.decoding.reader.layer import read_layer
from megawatt.patch.integrations.transformers.decoding.reader.parts import ModelParts, parts_of
from megawatt.patch.integrations.transformers.decoding.reader.probes import PartProbes
from megawatt.patch.integrations.transformers.decoding.reader.proof import prove
from megawatt.patch.integrations.transformers.decoding.reader.rope import ropes_of
from megawatt.patch.integrations.transformers.decoding.reader.shrink import shrink
from megawatt.patch.integrations.transformers.experts import why_not_the_interface
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.static_graph import gc_disabled

__all__ = ["network_of"]


def network_of(model: Any, guard: Guard) -> Network:
    """Returns the model as a `Network`, and adds the code that runs in it to the guard.

    Raises Refusal if it is not one, or if any of the user's code runs in it.
    """
    on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with gc_disabled(), on_cpu, torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _read(parts_of(model), guard)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Refusal(f"its parts do not fit together as the stages' do ({cause})") from error


def _read(parts: ModelParts, guard: Guard) -> Network:
    _check_implementations(parts, guard)
    small, weight = shrink(parts), parts.embedding.weight
    probes = PartProbes(small.copies)
    ropes = ropes_of(parts.rotary, {layer.layer_type for layer in parts.layers}, weight.device, guard)
    variants = prove(parts_of(small.model), small.special_tokens, probes, ropes, guard)
    for module in parts.body.children():
        if "embed_scale" in module._buffers:
            guard.add_values(module, "embed_scale")
    tables = {rope: RopeTables(rope.width, rope.tables) for rope in ropes.values()}
    builder = StageBuilder(parts.config, probes, {kind: tables[rope] for kind, rope in ropes.items()})
    hidden = read_embedding(builder, parts)
    for index, (layer, variant) in enumerate(zip(parts.layers, variants, strict=True)):
        hidden = read_layer(builder, layer, variant, index, hidden)
    read_head(builder, parts, hidden)
    return Network(tuple(builder.stages), weight.dtype, weight.device)


def _check_implementations(parts: ModelParts, guard: Guard) -> None:
    """Refuses attention or experts of the user's, which the proof would not run."""
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    name = parts.config._attn_implementation
    if name != "eager":
        is_known = name in ("sdpa", "flex_attention") or name.startswith("flash_attention")
        if not is_known or not is_library(guard.add_reader(functools.partial(registry.get, name))):
            raise Refusal(f"its attention, {name}, is not one of transformers' own")
    experts = [layer.moe.experts for layer in parts.layers if layer.moe is not None]
    if reason := next(filter(None, map(why_not_the_interface, experts)), None):
        raise Refusal(f"no stage computes its experts: {reason}")
    if experts:
        guard.add_reader(functools.partial(why_not_the_interface, experts[0]))
