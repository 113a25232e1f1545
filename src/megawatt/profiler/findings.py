"""Finds what could be faster, with the estimated saving and a remedy. No op's time counts in two findings."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from megawatt.graph.obstacles import Obstacle
from megawatt.measure.roofline import KERNEL_MS, LAUNCH_MS
from megawatt.profiler.counter import Op
from megawatt.profiler.dataflow import DataflowGraph
from megawatt.profiler.entries import Finding, fold_layer_indices
from megawatt.profiler.patterns import PatternLookup
from megawatt.profiler.run import ProfileRun
from megawatt.profiler.timeline import KernelEvent

_MIN_TIME_FRACTION = 0.02  # smaller findings are left out
_MIN_LAUNCHES = 10  # with fewer, the idle time is only the latency of the first and the last
# The fractions of the roofline that a well-shaped GEMM and fused attention reach, measured on an H100.
_GEMM_EFFICIENCY, _ATTENTION_EFFICIENCY = 0.85, 0.5

_REMEDIES = {
    "fusion": "Fuse it: try torch.compile on this code, then a Triton kernel through megawatt.extend.",
    "attention": "Call scaled_dot_product_attention or megawatt.ops.attention, which never write the scores.",
    "padding": "Pad it to a multiple of 64, or call megawatt.ops.linear, which takes any size.",
    "wave": "Choose a size or a tile that fills whole waves, or split the work into more and smaller blocks.",
    "precision": 'Run in bf16, or allow TF32 with torch.set_float32_matmul_precision("high"). Both round more.',
    "layout": "Produce the tensor in the layout that its consumer needs, or let the consumer take its strides.",
    "synchronisation": "Keep the value on the GPU, and read it once at the end or every few steps.",
    "pattern": "Call megawatt.optimize(model).",
    "launches": 'Replay it as a CUDA graph, as torch.compile(mode="reduce-overhead") does, or use a larger batch.',
}


class Opportunity(NamedTuple):
    """A possible saving. Those with the same kind, text and remedy add up to one finding."""

    kind: str
    text: str
    ops: Sequence[int]
    ms: float  # the GPU time saved
    launches: int = 0  # the launches saved
    remedy: str = ""  # overrides the default for its kind


def findings_of(run: ProfileRun) -> list[Finding]:
    graph, patterns, claimed = DataflowGraph(run.ops), PatternLookup(run.sites), set[int]()
    syncs = list(_host_syncs(run))
    host_ms = max(run.steady_idle_ms - sum(opportunity.ms for opportunity in syncs), 0)
    opportunities: list[Opportunity] = []
    by_op = (_each_op(run, rule) for rule in _RULES)
    for search in (
        _attention(run, graph),
        _fused_into_gemms(run, patterns),
        *by_op,
        _fusible_chains(run, graph, claimed),
    ):
        for opportunity in search:
            if opportunity.ms > 0 and claimed.isdisjoint(opportunity.ops):
                claimed.update(opportunity.ops)
                host_saving = opportunity.launches * host_ms / run.launches
                opportunities.append(opportunity._replace(ms=max(opportunity.ms, host_saving)))
    opportunities, stopped = _with_obstacles(run, opportunities, patterns)
    findings = _merge(run, [*_with_patterns(run, opportunities, patterns), *syncs])
    if run.launches >= _MIN_LAUNCHES and host_ms > 0.1 * run.busy_ms:
        text = f"The GPU waits for the host between {run.launches:,} launches"
        findings.append(Finding("launches", host_ms, text, "", _REMEDIES["launches"], run.launches))
    min_ms = max(_MIN_TIME_FRACTION * (run.wall_ms or run.busy_ms), KERNEL_MS)
    return sorted([*(finding for finding in findings if finding.ms >= min_ms), *stopped], key=lambda each: -each.ms)


def _with_obstacles(
    run: ProfileRun, opportunities: Sequence[Opportunity], patterns: PatternLookup
) -> tuple[list[Opportunity], list[Finding]]:
    """Returns the opportunities that no line of the user's has stopped, and a finding for each line that has any."""
    others, savings = [], defaultdict[Obstacle, float](float)
    for opportunity in opportunities:
        path = max((run.ops[index] for index in opportunity.ops), key=lambda op: op.ms).site.path
        obstacle = patterns.obstacle_for(path) if opportunity.kind in ("attention", "fusion") else None
        if obstacle is None:
            others.append(opportunity)
        else:
            savings[obstacle] += opportunity.ms
    counts = Counter(each for found in patterns.obstacles.values() for each in found)
    return others, [
        Finding("obstacle", savings[each], each.text[0].upper() + each.text[1:], each.line, f"{each.remedy}.", count)
        for each, count in counts.items()
    ]


def _merge(run: ProfileRun, opportunities: Sequence[Opportunity]) -> list[Finding]:
    groups = defaultdict(list)
    for opportunity in opportunities:
        remedy = opportunity.remedy or _REMEDIES[opportunity.kind]
        groups[opportunity.kind, opportunity.text, remedy].append(opportunity)
    findings = []
    for (kind, text, remedy), group in groups.items():
        locations = Counter[str]()
        for op in (run.ops[index] for opportunity in group for index in opportunity.ops):
            locations[", ".join(filter(None, (fold_layer_indices(op.site.path), op.site.line)))] += int(1e6 * op.ms) + 1
        where = next((location for location, _ in locations.most_common() if location), "")
        findings.append(Finding(kind, sum(opportunity.ms for opportunity in group), text, where, remedy, len(group)))
    return findings


def _with_patterns(run: ProfileRun, opportunities: Sequence[Opportunity], patterns: PatternLookup) -> list[Opportunity]:
    """Relabels the fusible chains and copies that `optimize` would remedy, so that they become one finding."""
    savings, others, ours = Counter[str](), [], []
    for opportunity in opportunities:
        heaviest = max((run.ops[index] for index in opportunity.ops), key=lambda op: op.ms)
        if (name := patterns.pattern_for(heaviest.site.path, opportunity.kind)) is None:
            others.append(opportunity)
        elif opportunity.kind in ("attention", "padding"):  # these stay separate findings
            others.append(opportunity._replace(remedy=_REMEDIES["pattern"]))
        else:
            ours.append(opportunity)
            savings[name] += int(1e6 * opportunity.ms)
    text = f"megawatt has patterns for this work: {', '.join(name for name, _ in savings.most_common())}"
    return [*others, *(opportunity._replace(kind="pattern", text=text) for opportunity in ours)]


def _attention(run: ProfileRun, graph: DataflowGraph) -> Iterator[Opportunity]:
    for shape, members in graph.score_matrices().items():
        ops = [run.ops[index] for index in members]
        fused = (
            sum(run.roofline.compute_ms(op.flops, op.unit) for op in ops if op.kind == "gemm") / _ATTENTION_EFFICIENCY
        )
        calls = sum("softmax" in op.name for op in ops)
        text = f"Attention writes its S × S scores, {'×'.join(map(str, shape))}, to memory"
        saved = sum(op.ms for op in ops) - max(fused, calls * LAUNCH_MS)
        yield Opportunity("attention", text, members, saved, sum(op.launches for op in ops) - calls)


def _fused_into_gemms(run: ProfileRun, patterns: PatternLookup) -> Iterator[Opportunity]:
    """Yields the ops that the patterns fuse into a GEMM, so that all of their time is saved."""
    losses = {op.site.path for op in run.ops if op.name == "nll_loss_backward"}
    for index, op in enumerate(run.ops):
        if op.ms and op.kind in ("pointwise", "reduction", "copy", "other"):
            pattern = patterns.pattern_for(op.site.path, "fusion")
            if pattern == "mlp" or (pattern == "loss" and op.site.path in losses):
                yield Opportunity("fusion", "", [index], op.ms, op.launches)


def _fusible_chains(run: ProfileRun, graph: DataflowGraph, claimed: set[int]) -> Iterator[Opportunity]:
    for chain in list(graph.chains(claimed)):
        ops = [run.ops[index] for index in chain]
        names = [op.name for op in ops]
        listed = ", ".join(names if len(names) <= 8 else [*names[:7], "…"])
        text = f"{len(ops)} ops each make a pass over memory{' in the backward' * ops[0].is_backward}: {listed}"
        saved = sum(op.ms for op in ops) - max(run.roofline.memory_ms(graph.fused_bytes(chain)), KERNEL_MS)
        yield Opportunity("fusion", text, chain, saved, sum(op.launches for op in ops) - 1)


class OpSaving(NamedTuple):
    kind: str
    text: str
    ms: float


Rule = Callable[[ProfileRun, Op], OpSaving | None]


def _each_op(run: ProfileRun, rule: Rule) -> Iterator[Opportunity]:
    for index, op in enumerate(run.ops):
        if op.ms and (saving := rule(run, op)) is not None:
            yield Opportunity(saving.kind, saving.text, [index], saving.ms, op.is_layout_copy)


def _padding(run: ProfileRun, op: Op) -> OpSaving | None:
    if not op.unaligned_dim:
        return None
    text = f"A GEMM has a dimension of {op.unaligned_dim}, which is not a multiple of 8"
    return OpSaving("padding", text, op.ms - max(run.floor_ms(op) / _GEMM_EFFICIENCY, LAUNCH_MS))


def _precision(run: ProfileRun, op: Op) -> OpSaving | None:
    if op.kind not in ("gemm", "convolution") or not op.shapes.endswith("float32") or op.unit != "fp32":
        return None
    text = f"{'GEMMs' if op.kind == 'gemm' else 'Convolutions'} in fp32 run without tensor cores"
    before, after = (max(run.floor_ms(op, unit), KERNEL_MS) for unit in ("fp32", "tf32"))
    return OpSaving("precision", text, op.ms * (1 - after / before))


def _layout(_: ProfileRun, op: Op) -> OpSaving | None:
    if op.is_layout_copy:
        return OpSaving("layout", f"A copy of {op.shapes} changes only its layout", op.ms)
    transpose_ms = sum(kernel.ms for kernel in op.kernels if re.search("nchwToNhwc|nhwcToNchw", kernel.name))
    text = "cuDNN copies convolutions' tensors to channels-last and back"
    return OpSaving("layout", text, transpose_ms) if transpose_ms else None


def _wave_quantization(run: ProfileRun, op: Op) -> OpSaving | None:
    kernel, sm_count = max(op.kernels, key=lambda kernel: kernel.ms, default=None), run.roofline.processors
    if kernel is None or kernel.ms < 10 * KERNEL_MS or not (tiles := _tile_count(op, kernel)):
        return None
    waves, tail = math.ceil(tiles / sm_count), tiles % sm_count
    # Where many blocks are resident on an SM, a few more cost little.
    if not 0 < tail <= sm_count / 2 or (waves > 1 and kernel.blocks_per_sm > 2):
        return None
    text = f"{op.name} has {tiles} tiles for {sm_count} SMs: its last wave is {tail / sm_count:.0%} full"
    return OpSaving("wave", text, min(kernel.ms * (1 - tiles / sm_count / waves), op.ms - run.floor_ms(op)))


def _tile_count(op: Op, kernel: KernelEvent) -> int:
    """Returns the number of output tiles. cuBLAS's persistent kernels run one block per SM, and name their tile."""
    tile = re.match(r"nvjet_\w*?_(\d+)x(\d+)_", kernel.name)
    if tile is None or op.kind != "gemm" or "splitK" in kernel.name or len(op.writes[0].shape) < 2:
        return kernel.blocks
    *batch, m, n = op.writes[0].shape
    return math.prod(batch) * math.ceil(n / int(tile[1])) * math.ceil(m / int(tile[2]))


_RULES: tuple[Rule, ...] = (_padding, _precision, _layout, _wave_quantization)


def _host_syncs(run: ProfileRun) -> Iterator[Opportunity]:
    """Yields the idle time that each host sync causes: without it, the host would be that far ahead of the GPU."""
    savings = [min(sync.ms, sync.idle_after) for sync in run.syncs]
    scale = min((run.idle_ms or 0) / sum(savings), 1) if sum(savings) else 0
    for sync, idle_ms in zip(run.syncs, savings, strict=True):
        op = None if sync.op is None else run.ops[sync.op]
        cause = "a synchronize" if op is None else {"_local_scalar_dense": "item()"}.get(op.name, op.name)
        text = f"The host waits for the GPU in {cause}{f' at {op.site.line}' if op and op.site.line else ''}"
        yield Opportunity("synchronisation", text, [] if sync.op is None else [sync.op], scale * idle_ms)
