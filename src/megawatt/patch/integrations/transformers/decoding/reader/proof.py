"""Proves that the stages which are read from the small copy compute what its own code does."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.stages import Buffer, ExpertsStage, GemvStage, RopeTables, Stage
from megawatt.engines.decode.megakernel.stages.base import TwinRun
from megawatt.graph.guard import Guard
from megawatt.patch.integrations.transformers.decoding.reader.builder import LayerVariant, StageBuilder
from megawatt.patch.integrations.transformers.decoding.reader.ends import read_embedding, read_head
from megawatt.patch.integrations.transformers.decoding.reader.layer import read_layer, variants_of
from megawatt.patch.integrations.transformers.decoding.reader.parts import ModelParts
from megawatt.patch.integrations.transformers.decoding.reader.probes import PartProbes
from megawatt.patch.integrations.transformers.decoding.reader.rope import RopeFrequencies
from megawatt.patch.integrations.transformers.decoding.reader.small_sizes import HIDDEN, VOCABULARY
from megawatt.patch.integrations.transformers.decoding.reader.stock_run import Section, run_stock
from megawatt.runtime.refusal import Refusal

# Far apart, so that every RoPE frequency matters, and any scaling by position shows.
_FAR_POSITIONS = (0, 1, 7, 300, 9_000, 70_000, 3_000_000)
_TOLERANCE = 2e-5  # stock computes its norms and softmaxes in fp32


def prove(
    small: ModelParts, special_tokens: int, probes: PartProbes, ropes: dict[str, RopeFrequencies], guard: Guard
) -> list[LayerVariant]:
    """Returns the variant that each layer is. Raises Refusal if some section of the model is none."""
    tokens = torch.arange(max(len(_FAR_POSITIONS), special_tokens + 1))
    far = torch.tensor([*_FAR_POSITIONS, *range(_FAR_POSITIONS[-1] + 1, _FAR_POSITIONS[-1] + VOCABULARY)])[
        : len(tokens)
    ]
    runs = [far if small.position_embedding is None else tokens + VOCABULARY - len(tokens)]
    if not all(rope.is_static for rope in ropes.values()):
        runs.insert(0, tokens)
    found = []
    for positions in runs:
        sections = run_stock(small, tokens, positions, guard)
        # These tables have a row for each token, since one for each position would be huge.
        tables = {kind: _tables_at(rope, positions) for kind, rope in ropes.items()}
        run = TwinRun(tokens, positions if small.position_embedding is not None else tokens, torch.float64)
        found.append(_match(StageBuilder(small.config, probes, tables), small, run, sections))
    if found[0] != found[-1]:
        raise Refusal("its layers compute one thing at short lengths and another at long ones")
    return found[0]


def _tables_at(rope: RopeFrequencies, positions: Tensor) -> RopeTables:
    tables = rope.rows(positions, int(positions.max()) + 1)
    return RopeTables(rope.width, lambda _: tables)


def _match(builder: StageBuilder, parts: ModelParts, run: TwinRun, sections: list[Section]) -> list[LayerVariant]:
    if not _agrees(builder, run, sections[0], lambda _: read_embedding(builder, parts)):
        raise Refusal("its embedding is more than a scaled lookup, at least for the tokens that its config names")
    found: list[LayerVariant] = []
    latest: dict[tuple[str, bool], LayerVariant] = {}  # for each kind of layer, to try first
    for index, (layer, section) in enumerate(zip(parts.layers, sections[1:-1], strict=True)):
        kind = layer.layer_type, layer.moe is None
        for variant in sorted(variants_of(builder, layer), key=lambda each: each != latest.get(kind)):
            if _agrees(builder, run, section, functools.partial(read_layer, builder, layer, variant, index)):
                found.append(variant)
                latest[kind] = variant
                break
        else:
            raise Refusal(f"its layer {index} has parts that the stages know, and computes something else")
    if not _agrees(builder, run, sections[-1], functools.partial(read_head, builder, parts)):
        raise Refusal("its head is more than a norm, a linear layer, a scale and a softcap")
    return found


def _agrees(builder: StageBuilder, run: TwinRun, section: Section, read: Callable[[Buffer], Buffer]) -> bool:
    """Reads a section, and returns whether its twins compute what stock did."""
    given, first = Buffer(HIDDEN), len(builder.stages)
    if section.input is not None:
        run.values[given] = section.input
    out, stages = read(given), builder.stages[first:]
    for stage in stages:
        run.values[stage.out] = stage.twin(run)
    ours, theirs = run.values[out], section.output
    if theirs is None or ours.shape != theirs.shape or _bounds_of(stages) != section.bounds:
        return False
    return bool(((ours - theirs).norm(dim=1) < _TOLERANCE * theirs.norm(dim=1)).all())


def _bounds_of(stages: list[Stage]) -> set[float]:
    limits = [stage.nonlinearity.limit for stage in stages if isinstance(stage, GemvStage | ExpertsStage)]
    clips = [stage.clip for stage in stages if isinstance(stage, GemvStage)]
    return {bound for bound in (*limits, *clips) if bound is not None}
