"""A rule looks at one step, and fuses it with its neighbours if they are what it knows."""

import contextlib
from collections.abc import Container

from megawatt.engines.fusion.program import Program
from megawatt.engines.fusion.rules import attention, convolutions, layers, norms
from megawatt.engines.fusion.sheet import Sheet, is_float

# (pattern, the step at which a rule starts, rule). An earlier one has the first claim on a sum.
_RULES = (
    ("resnet", "group_norm", convolutions.group_norm),
    ("resnet", "conv1d", convolutions.line),
    ("resnet", "conv_transpose1d", convolutions.line),
    ("resnet", "conv2d", convolutions.planes),
    ("resnet", "interpolate", convolutions.doubling),
    ("block", "layer_norm", norms.with_sum_and_modulation),
    ("norm", "layer_norm", norms.alone),
    ("norm", "rms_norm", norms.alone),
    ("mlp", "linear", layers.mlp),
    ("mlp", "gelu", layers.gate),
    ("mlp", "linear", layers.activated),
    ("rope", "stack", attention.rotation),
    ("attention", "scaled_dot_product_attention", attention.core),
    ("attention", "linear", attention.shared_input),
    ("block", "mul", norms.product_and_sum),
)
PATTERNS = frozenset(pattern for pattern, *_ in _RULES)


def fused(program: Program, patterns: Container[str], precision: str | None = None) -> Program:
    """It takes over the values of `program`, which is then spent."""
    sheet = Sheet(program, precision)
    for pattern, name, rule in _RULES:
        for step in [step for step in sheet.places if step.name == name and pattern in patterns]:
            if step in sheet.places and step.out.shape.numel() and all(is_float(x, step.out) for x in step.reads[:1]):
                with contextlib.suppress(KeyError):  # from `bound`, for an option that the rule does not know
                    rule(sheet, step)
    return sheet.finished()
