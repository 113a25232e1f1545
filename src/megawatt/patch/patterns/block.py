"""The pattern for a Transformer's layer, or a part of one with a residual sum and a norm. It is traced as a whole."""

import dis
import inspect

from torch import nn

from megawatt.patch.base import Findings, Patch, each_module, require_class_forward
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.transformers.latent import LatentPatch, cache_index_of
from megawatt.patch.integrations.transformers.recurrent.cache import StatefulPatch
from megawatt.patch.integrations.transformers.recurrent.routing import is_mixer
from megawatt.patch.integrations.transformers.shared_kv import SharedKVPatch, shares_kv
from megawatt.patch.patterns import encoder_layer
from megawatt.patch.patterns.norm import looks_like_norm


def find(root: nn.Module) -> Findings:
    stacked = {layer for stack in root.modules() if isinstance(stack, nn.ModuleList) for layer in stack}

    def match(module: nn.Module) -> Patch | None:
        if (patch := encoder_layer.match(module)) is not None:
            return patch
        if not (_sums_and_norms(module) or (module in stacked and _holds_blocks(module))):
            return None
        require_class_forward(module)
        if shares_kv(module):
            return SharedKVPatch(module, "block")
        if cache_index_of(module) is not None:
            return LatentPatch(module, "block")
        return (StatefulPatch if any(map(is_mixer, module.modules())) else FusedPatch)(module, "block")

    return each_module(root, "block", match)


def _sums_and_norms(module: nn.Module) -> bool:
    children = list(module.children())
    if not any(map(looks_like_norm, children)) or any(isinstance(x, nn.ModuleList | nn.Embedding) for x in children):
        return False
    # The forwards of PyTorch's own attention and of ours are not traced. That of transformers is part of a block.
    untraced = any(isinstance(part, nn.MultiheadAttention) for part in module.modules()) or hasattr(module, "is_causal")
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    adds = code is not None and any(step.argrepr in ("+", "+=") for step in dis.get_instructions(code))
    return adds and not (untraced or is_mixer(module)) and any(x.ndim == 2 for x in module.parameters())


def _holds_blocks(layer: nn.Module) -> bool:
    """Returns whether `layer` is one layer made of residual sublayers, as BERT's and T5's are, and not a stack."""
    blocks = [part for part in layer.modules() if _sums_and_norms(part)]
    return bool(blocks) and len(set(map(type, blocks))) == len(blocks) - any("cross" in x for x in layer._modules)
