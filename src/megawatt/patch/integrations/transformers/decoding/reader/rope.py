"""A rotary embedding as tables of cos and sin, which follow the length where its frequencies do."""

import copy
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.graph.guard import Guard
from megawatt.graph.proxy import target_of
from megawatt.patch.integrations.transformers.decoding.reader.clone import bare_clone

_MIN_ROWS = 2048


def has_static_rope(config: Any) -> bool:
    """Returns whether the RoPE frequencies are independent of the sequence length, as some kinds' are not."""
    kinds = [str(each.get("rope_type")) for each in _rope_settings(config.get_text_config())]
    return not any("dynamic" in kind or "longrope" in kind for kind in kinds)


def has_one_rope(config: Any, first_length: int, last_length: int) -> bool:
    """Returns whether the RoPE frequencies are the same at all lengths between these two."""
    config = config.get_text_config()
    for each in _rope_settings(config):
        kind = str(each.get("rope_type"))
        if kind == "longrope" and first_length <= each["original_max_position_embeddings"] < last_length:
            return False
        if "dynamic" in kind and last_length >= config.max_position_embeddings:
            return False
    return True


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict)]


class _HeldTables(NamedTuple):
    lengths: range
    tables: tuple[Tensor, Tensor]


class RopeFrequencies:
    """The frequencies of a rotary module for one type of layer. It works on a snapshot, and never calls the model."""

    def __init__(self, rotary: Any, layer_type: str | None, device: torch.device, guard: Guard) -> None:
        self._layer_type, self._prefix, self._device = layer_type, f"{layer_type}_" if layer_type else "", device
        self._rotary = bare_clone(rotary)
        self._rotary._buffers = {name: x.to("cpu", copy=True) for name, x in rotary._buffers.items()}
        self._kind = rotary.rope_type[layer_type] if layer_type else rotary.rope_type
        self.is_static = "dynamic" not in self._kind and self._kind != "longrope"
        if not self.is_static:
            self._rotary.config = copy.deepcopy(target_of(rotary.config))
        self.width = 2 * len(getattr(rotary, f"{self._prefix}inv_freq"))
        self._held: _HeldTables | None = None
        guard.add_values(rotary, self._prefix + ("original_inv_freq" if self._kind == "longrope" else "inv_freq"))

    def tables(self, length: int) -> tuple[Tensor, Tensor]:
        if (held := self._held) is None or length not in held.lengths:
            lengths = self._lengths_like(length)
            rows = min(max(_MIN_ROWS, 1 << (length - 1).bit_length()), lengths[-1])
            with torch.inference_mode(False):
                tables = self.rows(torch.arange(rows, device=self._device), length)
            if self._device.type == "cuda":  # another call may read them on another stream
                torch.cuda.current_stream(self._device).synchronize()
            held = self._held = _HeldTables(range(lengths.start, rows + 1), tables)
        return held.tables

    def rows(self, positions: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Returns cos and sin at the positions, in a step whose longest row has `length` tokens."""
        rotary = self._rotary
        if not self.is_static:
            rotary, last = bare_clone(rotary), torch.tensor([[length - 1]], device="cpu")
            rotary(last.float(), last, *filter(None, [self._layer_type]))  # which sets its frequencies
        frequencies = getattr(rotary, f"{self._prefix}inv_freq").to(positions.device, torch.float32)
        angles, scale = positions.float()[:, None] * frequencies, getattr(rotary, f"{self._prefix}attention_scaling")
        return angles.cos() * scale, angles.sin() * scale

    def _lengths_like(self, length: int) -> range:
        """Returns the lengths that have the same frequencies as this one."""
        if self.is_static:
            return range(sys.maxsize)
        if self._kind == "longrope":
            settings = self._rotary.config.rope_parameters
            edge = (settings[self._layer_type] if self._layer_type else settings)["original_max_position_embeddings"]
            return range(edge + 1) if length <= edge else range(edge + 1, sys.maxsize)
        edge = self._rotary.original_max_seq_len
        return range(edge) if length < edge else range(length, length + 1)


def ropes_of(rotary: Any, layer_types: set[str], device: torch.device, guard: Guard) -> dict[str, RopeFrequencies]:
    """Returns the rope of each type of layer that has one."""
    if hasattr(rotary, "inv_freq"):
        return dict.fromkeys(layer_types, RopeFrequencies(rotary, None, device, guard))
    typed = (each for each in layer_types if hasattr(rotary, f"{each}_inv_freq"))
    return {each: RopeFrequencies(rotary, each, device, guard) for each in typed}
