"""Samples, benchmarks and peers of the gated delta rule and of SSD."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.recurrence import op, reference
from megawatt.ops.spec import Case, Cost, Inputs, Peer, RandomTensor, Spec, fixed, normal, size_of, uniform

_MAX_TOKEN_LOOP = 300  # beyond it the reference goes by chunks, since a loop over tokens saves each one's state


def _sequences(
    batch: int, length: int, state: Sequence[int], lengths: Sequence[int], states: bool, starts: float
) -> dict[str, Any]:
    arguments: dict[str, Any] = {"cu_seqlens": fixed([0, *itertools.accumulate(lengths)])} if lengths else {}
    if states:
        arguments |= {"initial_state": normal(len(lengths) or batch, *state, dtype=torch.float32), "return_state": True}
    return arguments | ({"starts": uniform(batch, length).then(lambda x: x < starts)} if starts else {})


def _rates(heads: int, like: Tensor) -> Tensor:
    """Returns each head's rate of decay, from a memory of a thousand tokens to one of a single token."""
    return torch.logspace(-3, 0, heads, device=like.device)


def delta_case(
    name: str, shape: tuple[int, int, int, int], key_width: int = 128, value_width: int = 128, *,
    lengths: Sequence[int] = (), states: bool = False, starts: float = 0.0, normalize_qk: bool = True, **options: Any,
) -> Case:  # fmt: skip
    batch, length, key_heads, heads = shape
    keys = normal(batch, length, key_heads, key_width, std=1.0 if normalize_qk else key_width**-0.5)
    tensors: dict[str, RandomTensor] = {
        "q": keys,
        "k": keys,
        "v": normal(batch, length, heads, value_width),
        "g": normal(batch, length, heads, dtype=torch.float32).then(lambda x: -F.softplus(x) * _rates(heads, x)),
        "beta": normal(batch, length, heads).then(torch.sigmoid),
    }
    label = f"{batch} x {length}, {key_heads}/{heads} heads of {key_width}"
    sequences = _sequences(batch, length, (heads, key_width, value_width), lengths, states, starts)
    return Case(f"{label}, {name}" if name else label, **tensors | sequences | options, normalize_qk=normalize_qk)


def ssd_case(
    name: str, shape: tuple[int, int, int, int], state_width: int = 128, head_width: int = 64, *,
    lengths: Sequence[int] = (), states: bool = False, starts: float = 0.0, skip: bool = False, learns_a: bool = True,
) -> Case:  # fmt: skip
    batch, length, groups, heads = shape
    tensors: dict[str, RandomTensor] = {
        "x": normal(batch, length, heads, head_width),
        "dt": normal(batch, length, heads, mean=-1).then(F.softplus),
        "a": normal(heads, learned=learns_a, dtype=torch.float32).then(lambda x: -2 * x.sigmoid() * _rates(heads, x)),
        **dict.fromkeys("bc", normal(batch, length, groups, state_width, std=state_width**-0.25)),
        **({"d": normal(heads)} if skip else {}),
    }
    label = f"{batch} x {length}, {heads} heads of {head_width}, {groups} groups of {state_width}"
    sequences = _sequences(batch, length, (heads, head_width, state_width), lengths, states, starts)
    return Case(f"{label}, {name}" if name else label, **tensors | sequences)


def _documents(total: int) -> list[int]:
    """Returns lengths of 64 to 1,151 tokens that add up to `total`."""
    lengths = (64 + index * 389 % 1088 for index in itertools.count(1))
    ends = [*itertools.takewhile(lambda end: end < total, itertools.accumulate(lengths)), total]
    return [end - begin for begin, end in itertools.pairwise([0, *ends])]


def _by_length(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(**inputs: Any) -> Any:
        is_short = next(iter(inputs.values())).shape[1] <= _MAX_TOKEN_LOOP
        return function(**inputs, scan=reference.by_token if is_short else reference.by_chunk)

    return run


def _cost(per_element: int, keys: str, values: str, inputs: Inputs, backward: bool) -> Cost:
    k, v = inputs[keys], inputs[values]
    flops = per_element * v.numel() * k.shape[3]
    return Cost(3 * flops, size_of(k, k, v) * 3 + size_of(v, v)) if backward else Cost(flops, size_of(k, k, v, v))


def allow_fla_backward() -> None:
    """Lifts FLA's refusal to run a gated backward on Hopper with Triton 3.6, for timing alone."""
    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True


def _fla_op(module: str, name: str) -> Any:
    allow_fla_backward()
    return getattr(importlib.import_module(f"fla.ops.{module}"), name)


def _fla_delta_rule(inputs: Inputs) -> Callable[..., Tensor]:
    function, offsets = _fla_op("gated_delta_rule", "chunk_gated_delta_rule"), inputs.get("cu_seqlens")
    offsets = None if offsets is None else offsets.long()

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize_qk: bool, **_: Any) -> Any:
        return function(q, k, v, g, beta, use_qk_l2norm_in_kernel=normalize_qk, cu_seqlens=offsets)[0]

    return run


def _fla_ssd(_: Inputs) -> Callable[..., Tensor]:
    function = _fla_op("simple_gla", "chunk_simple_gla")

    def run(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Any:
        q, k = (each.repeat_interleave(x.shape[2] // b.shape[2], 2) for each in (c, b))
        return function(q, k, x * dt[..., None], dt * a, scale=1.0)[0]

    return run


SPECS = [
    Spec(
        op.gated_delta_rule,
        reference.gated_delta_rule,
        samples=[
            delta_case("", (2, 5, 1, 1), 16, 24),
            delta_case("packed", (1, 150, 2, 4), 16, 24, lengths=(65, 0, 1, 80), states=True),
            delta_case("documents", (2, 70, 1, 1), 13, 9, states=True, starts=0.05, normalize_qk=False, scale=0.7),
        ],
        large_samples=[
            delta_case("", (3, 257, 16, 32)),
            delta_case("split", (1, 4200, 1, 2), states=True),
        ],
        benchmarks=[
            *(delta_case("", (*tokens, 16, 32)) for tokens in ((1, 8192), (1, 32768), (4, 8192))),
            delta_case("packed", (1, 32768, 16, 32), lengths=_documents(32768)),
            delta_case("", (1, 32768, 4, 8)),
            delta_case("", (3, 2500, 12, 24)),
        ],
        peers=[Peer("FLA", _fla_delta_rule, "fla")],
        cost=functools.partial(_cost, 6, "k", "v"),
        chunked_reference=_by_length(reference.gated_delta_rule),
    ),
    Spec(
        op.ssd,
        reference.ssd,
        samples=[
            ssd_case("", (2, 5, 1, 1), 16, 24, learns_a=False),  # one number's error cannot be judged by another's
            ssd_case("packed", (1, 150, 2, 4), 16, 24, lengths=(65, 0, 1, 80), states=True, skip=True),
            ssd_case("documents", (1, 70, 1, 18), 13, 9, starts=0.05),
        ],
        large_samples=[ssd_case("", (2, 1000, 2, 96), skip=True, states=True)],
        benchmarks=[ssd_case("", shape) for shape in ((1, 8192, 8, 128), (2, 4096, 1, 48), (3, 2500, 2, 80))],
        peers=[Peer("FLA", _fla_ssd, "fla")],
        cost=functools.partial(_cost, 4, "b", "x"),
        chunked_reference=_by_length(reference.ssd),
    ),
]
