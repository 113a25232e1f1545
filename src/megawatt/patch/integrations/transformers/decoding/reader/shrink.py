"""A small float64 copy of a model on the CPU: all its layers, classes and settings, with random parameters."""

import copy
import re
from typing import Any, NamedTuple

from torch import Tensor, nn

from megawatt.graph.proxy import target_of
from megawatt.patch.base import is_plain, why_not_bypassed
from megawatt.patch.integrations.layers import is_adapted
from megawatt.patch.integrations.quantized import is_library_layer
from megawatt.patch.integrations.transformers.decoding.reader.clone import bare_clone
from megawatt.patch.integrations.transformers.decoding.reader.matrices import is_transposed, matrix_of
from megawatt.patch.integrations.transformers.decoding.reader.noise import NoisePools
from megawatt.patch.integrations.transformers.decoding.reader.parts import ModelParts
from megawatt.patch.integrations.transformers.decoding.reader.small_sizes import SmallLinear, SmallSizes
from megawatt.patch.integrations.transformers.decoding.reader.torch_fallbacks import use_torch_fallbacks
from megawatt.runtime.refusal import Refusal

# Values that take effect in a few tokens of ordinary size. With its own epsilon, a norm would hide any scale before it.
_WINDOW, _CLIP, _EPS = 3, 1.0, 0.125
_RANK = 2


class SmallCopy(NamedTuple):
    model: Any
    copies: dict[nn.Module, nn.Module]  # by the model's own module; these norms have the model's epsilons
    special_tokens: int  # those that the config names have the first ids


def shrink(parts: ModelParts) -> SmallCopy:
    """Returns the model's small copy.

    Raises Refusal if a part is hooked or wrapped, or if the decoder has parameters in an unknown part.
    """
    shrinker = _Shrinker(parts)
    model = shrinker.copy_of(parts.root, "")
    for layer in parts.layers:
        if layer.is_recurrent:
            use_torch_fallbacks(shrinker.copies[layer.mixer])
    return SmallCopy(model, shrinker.copies, len(shrinker.token_ids))


class _Shrinker:
    def __init__(self, parts: ModelParts) -> None:
        self._parts, self._noise = parts, NoisePools()
        self._sizes = SmallSizes(parts, self._noise)
        self.copies: dict[nn.Module, nn.Module] = {}
        self.token_ids: dict[int, int] = {}
        self._configs: dict[int, Any] = {}
        self._memo: dict[int, Any] = {}  # so that a config and its copy have the same parts in common
        self._decoder = {*parts.body.modules(), *parts.head.modules()}
        self._add_owners(parts.root)

    def copy_of(self, module: Any, path: str) -> Any:
        if module not in self._decoder and next(module.parameters(), None) is not None:
            return nn.Module()  # an encoder of images or sound, which text must not reach
        if (state := why_not_bypassed(module)) is not None:
            raise Refusal(f"{f'its part {path[:-1]}' if path else 'it'} is {state}")
        if (linear := self._sizes.linears.get(module)) is not None:
            matrix = matrix_of(module)
            if is_adapted(module):
                self._add_adapters(module, linear)
            elif isinstance(matrix.weight, Tensor) and not is_library_layer(module):
                self._sizes.settings[module] |= self._linear_tensors(linear, matrix.bias, is_transposed(module))
            else:
                dense = nn.Linear(1, 1, device="meta")
                dense._parameters.update(self._linear_tensors(linear, matrix.bias, False))
                return dense
        clone = self.copies[module] = self._clone(module, path)
        for name, child in module._modules.items():
            clone._modules[name] = None if child is None else self.copy_of(child, f"{path}{name}.")
        if is_adapted(module) and linear is not None:
            clone.lora_dropout.eval()  # whose rate is read from the model
        if epsilons := [name for name in ("eps", "variance_epsilon") if type(vars(clone).get(name)) is float]:
            clone = bare_clone(clone)
            vars(clone).update(dict.fromkeys(epsilons, _EPS))
        return clone

    def _add_owners(self, module: nn.Module) -> bool:
        """Adds the modules between the root and the body to the decoder."""
        if module is self._parts.body or any(map(self._add_owners, module.children())):
            self._decoder.add(module)
            return True
        return False

    def _linear_tensors(self, linear: SmallLinear, bias: Tensor | None, transposed: bool) -> dict[str, Any]:
        tensors: dict[str, Any] = {"weight": self._noise.matrix(linear[:2], linear.gain, transposed)}
        tensors["bias"] = None if bias is None else self._noise.draw((linear.rows,), 0.3)
        return tensors | ({"nf": linear.rows} if transposed else {})

    def _add_adapters(self, layer: Any, linear: SmallLinear) -> None:
        """Sizes a LoRA layer's parts, with factors that add about as much as the base layer does."""
        linears = self._sizes.linears
        linears[layer.base_layer] = linear
        for name, a in layer.lora_A.items():
            linears[a] = SmallLinear(_RANK, linear.cols, 1.0)
            linears[layer.lora_B[name]] = SmallLinear(linear.rows, _RANK, linear.gain / (abs(layer.scaling[name]) or 1))
        # Only an adapter that is not in use can have these.
        self._decoder.difference_update(layer._modules.get("lora_magnitude_vector", nn.Module()).children())

    def _clone(self, module: Any, path: str) -> Any:
        clone, lengths, settings = bare_clone(module), self._sizes.lengths.get(module), self._sizes.settings[module]
        own = vars(clone)
        own.update({name: self._config(target_of(own[name])) for name in own.keys() & {"config", "text_config"}})
        if "gradient_checkpointing" in own:
            own["gradient_checkpointing"] = False
        if lengths:
            for name in own.keys() & {"hidden_size", "hidden_dim", "input_size"}:
                own[name] = lengths.get(own[name], own[name])
            if "normalized_shape" in own:
                own["normalized_shape"] = tuple(lengths.get(size, size) for size in own["normalized_shape"])
        for tensors in (clone._parameters, clone._buffers):
            for name, x in tensors.items():
                if x is not None and name not in settings:
                    tensors[name] = self._tensor(module, name, x, path)
        for name, value in settings.items():
            next((each for each in (clone._parameters, clone._buffers) if name in each), own)[name] = value
        return clone

    def _tensor(self, module: nn.Module, name: str, x: Tensor, path: str) -> Tensor | None:
        if module is self._parts.rotary or name == "embed_scale":
            return x.to("cpu", copy=True)
        if not x.is_floating_point():
            return None  # so that code which reads it fails
        if (lengths := self._sizes.lengths.get(module)) is None or x.ndim > 1 or not is_plain(x):
            raise Refusal(f"no stage computes with its {path}{name}")
        return self._noise.draw(tuple(lengths.get(size, size) for size in x.shape), 0.3, float(name != "bias"))

    def _config(self, config: Any) -> Any:
        if id(config) not in self._configs:
            small = self._configs[id(config)] = copy.deepcopy(config, self._memo)
            own = vars(small)
            is_eager = own.get("_experts_implementation_internal") in (None, "eager")
            own["_experts_implementation_internal"] = "eager" if is_eager else "batched_mm"  # which takes float64
            own["_attn_implementation_internal"] = "eager"
            # A rope that follows the length calls this, which has been done, and would enter huggingface_hub's code.
            own["standardize_rope_params"] = lambda: None
            for name, value in own.items():
                if name in ("sliding_window", "clip_qkv") and value:
                    own[name] = _WINDOW if name == "sliding_window" else _CLIP
                elif name.lstrip("_").startswith("output_") and value is True:
                    own[name] = False
                elif (
                    type(value) is int and re.search("token_(id|index)$", name) and 0 <= value < self._sizes.vocabulary
                ):
                    own[name] = self.token_ids.setdefault(value, len(self.token_ids))
        return self._configs[id(config)]
