"""The rule for all that lies between a denoiser's projections and its attention.

It follows q, k and v back from SDPA, through transposes, casts, rotations, norms, and the concatenations and slices of
tokens. What it finds is a list of streams, such as the text and the image, which one op writes side by side.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.graph.rewriter import CASTS, Rewriter, is_float
from megawatt.graph.rules.attention import heads_of
from megawatt.graph.rules.columns import CATS, parts_of, slice_of
from megawatt.graph.rules.norms import NormMatch, norm_ending_at
from megawatt.graph.rules.rope import swaps_heads_and_tokens
from megawatt.graph.rules.rotations import Rotation, rotation_ending_at
from megawatt.ops.rope.joined import MAX_STREAMS, MAX_WIDTH, JoinOptions, Stream, join_heads
from megawatt.runtime.arithmetic import next_power_of_two
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.ir import Value

KIND = "joined_heads"
_NORMS = ("layer_norm", "rms_norm")
_SWAPPED = {"BHSD": "BSHD", "BSHD": "BHSD"}  # the third layout is "BSN", with the heads flattened


class _Tokens(NamedTuple):
    """A range of the tokens of a tensor."""

    value: Any
    layout: str
    tokens: range


class _Path(NamedTuple):
    """The tokens of one stream, with the norm and the rotation that they pass through."""

    x: _Tokens
    norm: NormMatch | None = None
    rotation: _Tokens | None = None  # whose value is the `Rotation`

    def part(self, start: int, stop: int) -> "_Path":
        x, rotation = (each and each._replace(tokens=each.tokens[start:stop]) for each in (self.x, self.rotation))
        return self._replace(x=x, rotation=rotation)  # type: ignore[arg-type]


class _PathFinder(NamedTuple):
    rewriter: Rewriter
    dtype: torch.dtype  # of the result
    heads: int
    takes_norms: bool
    takes_rotations: bool

    def paths(self, value: Value, layout: str) -> list[_Path]:
        """Returns the streams whose concatenation is the value."""
        found = self._through(value, layout) if self._is_precise(value) else None
        if found is not None and all(is_float(path.x.value, value) for path in found):
            return found
        return [_Path(_all_of(value, layout))]

    def _is_precise(self, value: Value) -> bool:
        """Returns whether to leave out the value's rounding. Any other than the result's is deliberate."""
        return value.dtype in (self.dtype, torch.float32, torch.float64)

    def _through(self, value: Value, layout: str) -> list[_Path] | None:
        if value.is_input or not value.args:
            return None
        axis, source = layout.index("S"), value.args[0]
        if self.takes_norms and (norm := norm_ending_at(self.rewriter, value)):
            return [_Path(_all_of(norm.x, layout), norm)]
        if value.kind in CASTS and source.dtype.is_floating_point and source.device == value.device:
            return self.paths(source, layout)
        if layout in _SWAPPED and swaps_heads_and_tokens(value):
            return self.paths(source, _SWAPPED[layout])
        leading = source.shape[:-1] if value.kind in ("reshape", "flatten", "unflatten") else None
        if layout == "BSHD" and leading == value.shape[:2]:
            return self.paths(source, "BSN")
        if layout == "BSN" and leading == (*value.shape[:2], self.heads):
            return self.paths(source, "BSHD")
        if self.takes_rotations and (rotation := rotation_ending_at(value)) and _turns_whole_heads(rotation, layout):
            return self._rotated(rotation, layout)
        if (parts := parts_of(value, *CATS, axis=axis)) and all(x.ndim == value.ndim and x.shape[axis] for x in parts):
            return [path for part in parts for path in self.paths(part, layout)]
        whole, tokens = slice_of(value, axis)
        return _restricted(self.paths(whole, layout), tokens) if tokens and tokens.step == 1 else None

    def _rotated(self, rotation: Rotation, layout: str) -> list[_Path]:
        paths, start = self.paths(rotation.x, layout), 0
        if any(path.rotation for path in paths):
            paths = [_Path(_all_of(rotation.x, layout))]
        for at, path in enumerate(paths):
            tokens = range(start, start := start + len(path.x.tokens))
            paths[at] = path._replace(rotation=_Tokens(rotation, layout, tokens))
        return paths


def prepare(rewriter: Rewriter, node: Value) -> None:
    """Fuses the norms, the rotations and the joining of each of SDPA's inputs."""
    if node.ndim == 4:
        for index in range(3):
            if (heads := heads_of(node)[index]).ndim == 4 and is_float(heads, node):
                # Under autocast, attention would only narrow again what fp32 operands widened.
                is_narrowed = all(x.kind == node.kind and x.dtype == node.dtype for x in heads.readers)
                _fuse(rewriter, heads, node.dtype if is_narrowed else heads.dtype)


def _fuse(rewriter: Rewriter, heads: Value, dtype: torch.dtype) -> None:
    patterns, (_, count, _, head_dim) = rewriter.options.patterns, heads.shape
    if head_dim % 2 or count * next_power_of_two(head_dim) > MAX_WIDTH:
        return
    is_forced_apart = any(forced_backend(op) not in (None, forced_backend("rope") or "triton") for op in _NORMS)
    wants_norms = not (patterns.isdisjoint(("norm", "block")) or is_forced_apart)
    for takes_norms in dict.fromkeys((wants_norms, False)):
        paths = _PathFinder(rewriter, dtype, count, takes_norms, "rope" in patterns).paths(heads, "BHSD")
        if (options := _shared_options(paths, dtype)) is not None and len(paths) <= MAX_STREAMS:
            if len(paths) > 1 or paths[0].norm or paths[0].rotation:
                streams = [_stream_of(rewriter, path, heads) for path in paths]
                rewriter.fuse([heads], _run, streams, options).note(dtype=dtype, kind=KIND)
            return


def _shared_options(paths: Sequence[_Path], dtype: torch.dtype) -> JoinOptions | None:
    """Returns the options, unless the streams differ in their dtypes or in the kinds of their norms or rotations."""
    norms = {x.norm and (_NORMS[not x.norm.form.center], x.x.layout == "BSN", *x.norm.form[1:3]) for x in paths}
    rotations = {x.rotation.value.options for x in paths if x.rotation}
    if len(norms) > 1 or len(rotations) > 1 or len({path.x.value.dtype for path in paths}) > 1:
        return None
    options = JoinOptions(paths[0].x.value.dtype, dtype, *norms.pop() or ())
    return next((options._replace(interleaved=x.interleaved, tables=x.tables) for x in rotations), options)


def _all_of(value: Value, layout: str) -> _Tokens:
    return _Tokens(value, layout, range(value.shape[layout.index("S")]))


def _restricted(paths: Sequence[_Path], tokens: range) -> list[_Path]:
    found, start = [], 0
    for path in paths:
        found.append(path.part(max(tokens.start - start, 0), max(tokens.stop - start, 0)))
        start += len(path.x.tokens)
    return [path for path in found if path.x.tokens]


def _turns_whole_heads(rotation: Rotation, layout: str) -> bool:
    x, cos, sin, options, out = rotation
    keeps_pairs = options.interleaved == options.interleaved_out and (options.interleaved or layout != "BSN")
    return keeps_pairs and x.shape == out.shape and not (cos.requires_grad or sin.requires_grad)


def _stream_of(rewriter: Rewriter, path: _Path, heads: Value) -> Stream:
    """Adds the nodes that bring a stream's tensors into the op's layout."""
    count, (x, layout, tokens) = heads.shape[1], path.x
    shape = torch.Size((heads.shape[0], len(tokens), count, heads.shape[3]))
    x = rewriter.insert(heads, _tokens_first, x, layout, count, tokens.start, tokens.stop, shape=shape, dtype=x.dtype)
    stream = Stream(x.note(kind="view"), *path.norm.affine if path.norm else ())
    if path.rotation is None:
        return stream
    rotation, layout, tokens = path.rotation
    place = layout, count, 0, rotation.x.shape[layout.index("S")]
    cos, sin = (_part_of(rewriter, _table(rewriter, table, place), tokens, heads) for table in rotation[1:3])
    return stream._replace(cos=cos, sin=sin)


def _table(rewriter: Rewriter, table: Value, place: tuple[Any, ...]) -> Value:
    """Returns the node that lays out a table, which all layers share."""
    found = next((x for x in table.readers if x.target is _as_table and x.args[1:] == place), None)
    if found is None:
        with rewriter.graph.inserting_before(min(table.readers)):
            found = rewriter.graph.call(_as_table, (table, *place))
        source = torch.empty(table.shape, dtype=table.dtype, device="meta")
        found.describe(_as_table(source, *place)).note(device=table.device)
    return found


def _part_of(rewriter: Rewriter, table: Value, tokens: range, reader: Value) -> Value:
    if len(tokens) == table.shape[1]:
        return table
    shape = table.shape[0], len(tokens), *table.shape[2:]
    return rewriter.insert(reader, Tensor.narrow, table, 1, tokens.start, len(tokens), shape=shape, dtype=table.dtype)


def _tokens_first(x: Tensor, layout: str, heads: int, start: int, stop: int) -> Tensor:
    """Returns a view [B, stop - start, H, D]. If x has one token, that stands for all."""
    x = x.transpose(1, 2) if layout == "BHSD" else x.unflatten(2, (heads, -1)) if layout == "BSN" else x
    if x.shape[1] == stop - start:
        return x
    return x.expand(-1, stop - start, -1, -1) if x.shape[1] == 1 else x[:, start:stop]


def _as_table(table: Tensor, layout: str, *place: int) -> Tensor:
    table = torch.view_as_real(table.resolve_conj()).flatten(-2) if table.is_complex() else table
    table = _tokens_first(table[(None,) * (len(layout) - table.ndim)], layout, *place)
    table = table.float() if table.dtype == torch.float64 else table
    return table if table.stride(3) == 1 else table.contiguous()


def _run(streams: Sequence[Stream], options: JoinOptions) -> Tensor:
    if options.norm or any(each.cos is not None for each in streams):
        return join_heads(streams, options).transpose(1, 2)
    # With the tokens outermost, attention's result needs no copy before the output projection.
    return torch.cat([each.x for each in streams], 1).to(options.dtype).transpose(1, 2)
