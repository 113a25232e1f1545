"""Tells whether the arguments of a model's forward hold anything besides text."""

import re
from typing import Any

from torch import Tensor

from megawatt.patch.integrations.transformers.decoding.support import CACHE_NAMES

_TEXT = {"input_ids", "attention_mask", "position_ids", *CACHE_NAMES, "use_cache", "logits_to_keep"}
# What a model of text and images reads only together with pixels or audio.
_DESCRIBES_MEDIA = re.compile(
    r"(image|video)_(grid_thw|sizes|position_ids)|second_per_grid_ts|(pixel|feature)_attention_mask|spatial_shapes"
)


def first_extra_input(model: Any, arguments: dict[str, Any]) -> str | None:
    """Returns the name of an argument that could make a forward differ from one on tokens, positions and a cache."""
    has_media = model.config.get_text_config() is not model.config
    count = tokens.shape[-1] if isinstance(tokens := arguments.get("input_ids"), Tensor) else 0  # a step's, or all
    for name, value in arguments.items():
        if name in _TEXT or value is None or value is False or (name == "mm_encoder_outputs" and not value):
            continue
        marks_text = name.endswith("token_type_ids") and isinstance(value, Tensor) and not value[..., -count:].any()
        if not (has_media and (marks_text or _DESCRIBES_MEDIA.fullmatch(name))):
            return name
    return None


def text_positions(position_ids: Any, rows: int, count: int) -> list[int] | None:
    """Returns each row's position `count` columns from the end, if from there on they rise by one as a text's do."""
    if not isinstance(position_ids, Tensor) or position_ids.is_floating_point() or position_ids.ndim not in (2, 3):
        return None
    if position_ids.shape[-2] not in (1, rows) or position_ids.shape[-1] < count:
        return None
    positions = position_ids[..., -count:].cpu().numpy()
    axes = positions[None] if positions.ndim == 2 else positions[-3:]  # time, height and width, after any of the mask's
    first = axes[0, :, :1]
    if first.min() < 0 or (axes != first + range(count)).any():
        return None
    return first[:, 0].tolist() * (rows // len(first))  # type: ignore[no-any-return]
