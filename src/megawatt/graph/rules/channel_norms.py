"""Matches, from its end, what a video VAE does to each pixel: a norm over channels, a scale, a shift, an activation."""

from collections.abc import Callable
from typing import Any

from megawatt.graph.rewriter import (
    ACTIVATIONS,
    CASTS,
    Rewriter,
    activation_of,
    is_float,
    is_float_of_shape,
    operands,
    single_use,
)
from megawatt.graph.rules.norms import norm_ending_at
from megawatt.ops.conv.frames import FrameTerms
from megawatt.ops.conv.options import FrameOptions
from megawatt.runtime.ir import Value


class _Cursor:
    """Walks back from a clip through nodes that have no other reader. Each method that matches moves `start`."""

    def __init__(self, end: Value, min_itemsize: int) -> None:
        self.start, self._end, self._min_itemsize = end, end, min_itemsize
        self.casts()

    def at(self, *kinds: str) -> Any:
        is_own = self.start is self._end or len(self.start.users) == 1
        return self.start if is_own and self.start.kind in kinds else None

    def move(self, value: Value) -> None:
        self.start = value
        self.casts()

    def casts(self) -> None:
        """Skips the casts that lose no more bits than the convolution's own."""
        while self.at(*CASTS) and is_float(source := self.start.args[0], self.start):
            if self.start.dtype.itemsize < self._min_itemsize:
                break
            self.start = source

    def operand(self, kind: str, fits: Callable[[Any], bool], after: str | None = None) -> Any:
        """Matches an add or a mul, whose own input has the kind `after` if one is given. Returns its other operand."""
        for own, other in operands(self.at(kind), kind):
            is_clip = is_float(own, self.start) and own.shape == self.start.shape and own is not other
            if is_clip and fits(other) and (after is None or single_use(own, after)):
                self.move(own)
                return other
        return None


def ending_at(rewriter: Rewriter, end: Value, options: FrameOptions) -> tuple[Value, FrameTerms, FrameOptions]:
    """Returns the clip from which `prepare_frames` computes `end`, with the terms and options that make it do so."""
    cursor = _Cursor(end, options.dtype.itemsize)

    def is_per_channel(other: Any) -> bool:
        return is_float(other, end) and other.shape[-4:] == (end.shape[1], 1, 1, 1)

    def is_per_pixel(other: Any) -> bool:
        return is_float_of_shape(other, end)

    if node := cursor.at(*ACTIVATIONS):
        options = options._replace(activation=activation_of(node))
        cursor.move(node.args[0])
    cursor.operand("add", lambda other: type(other) is float and other == 0)
    shift = cursor.operand("add", is_per_channel) or cursor.operand("add", is_per_pixel, after="mul")
    terms = FrameTerms(scale=cursor.operand("mul", is_per_channel) or cursor.operand("mul", is_per_pixel), shift=shift)
    factor = cursor.operand("mul", lambda other: type(other) in (int, float))
    if node := cursor.at("normalize"):
        x, power, axis, eps, _ = node.bind_arguments(input=None, p=2.0, dim=1, eps=1e-12, out=None)
        if power == 2 and axis in (1, -4):
            options = options._replace(norm="l2", eps=float(eps))
            cursor.move(x)
    elif (node := cursor.at("div")) and (found := _rms_norm_at(node)) is not None:
        options = options._replace(norm="rms", eps=found)
        cursor.start = node.args[0]
    elif (node := cursor.at("movedim")) and node.args[1:] == (-1, 1) and len(node.args[0].users) == 1:
        norm = norm_ending_at(rewriter, node.args[0])
        is_over_channels = norm and norm.x.kind == "movedim" and norm.x.args[1:] == (1, -1) and not norm.form.offset
        if norm and is_over_channels and (factor is None or norm.affine[1] is None):  # the factor precedes the bias
            options = options._replace(norm="layer" if norm.form.center else "rms", eps=norm.form.eps)
            terms, cursor.start = terms._replace(weight=norm.affine[0], bias=norm.affine[1]), norm.x.args[0]
    return cursor.start, terms, options._replace(factor=1.0 if factor is None else float(factor))


def _rms_norm_at(node: Value) -> float | None:
    """Matches x / sqrt(mean(x², over channels) + eps), and returns eps."""
    for x, root in operands(node, "div")[:1]:
        for mean, eps in operands(single_use(root, "sqrt") and root.args[0], "add"):
            if type(eps) is float and single_use(mean, "mean"):
                square, axis, keeps = mean.bind_arguments(input=None, dim=None, keepdim=False)
                if axis in (1, -4) and keeps and square.kind == "pow" and square.args == (x, 2):
                    return eps
    return None
