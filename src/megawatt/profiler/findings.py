"""What could be faster, how much is at stake, and the remedy. No op's time counts in two findings."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from megawatt.measure.roofline import KERNEL_MS, LAUNCH_MS
from megawatt.profiler.counter import Op
from megawatt.profiler.groups import Flow
from megawatt.profiler.patterns import Patterns
from megawatt.profiler.report import Finding, folded
from megawatt.profiler.run import ProfileRun
from megawatt.profiler.timeline import Kernel

_LEAST_SHARE = 0.02  # of the whole time
_FEWEST_LAUNCHES = 10  # under which the idle time is the latency of the first and of the last
# Of the roofline, for a well-shaped product and for fused attention. Measured on an H100.
_PRODUCT_SHARE, _ATTENTION_SHARE = 0.85, 0.5

_REMEDIES = {
    "fusion": "Fuse it: try torch.compile on this code, then a Triton kernel through megawatt.extend.",
    "attention": "Call scaled_dot_product_attention or megawatt.ops.attention, which never write the scores.",
    "padding": "Pad it to a multiple of 64, or call megawatt.ops.linear, which takes any size.",
    "wave": "Choose a size or a tile that fills whole waves, or split the work into more and smaller blocks.",
    "precision": 'Run in bf16, or allow TF32 with torch.set_float32_matmul_precision("high"). Both round more.',
    "layout": "Make the tensor in the layout that its reader wants, or let the reader take its strides.",
    "synchronisation": "Keep the value on the card, and read it once at the end or every few steps.",
    "pattern": "Call megawatt.optimize(model).",
    "launches": 'Replay it as a CUDA graph, as torch.compile(mode="reduce-overhead") does, or use a larger batch.',
}


class Lead(NamedTuple):
    """Leads of one kind and text add up to a finding."""

    kind: str
    text: str
    ops: Sequence[int]
    ms: float  # saved on the card
    launches: int = 0  # saved
    remedy: str = ""  # if it has a better one than its kind


def findings_of(run: ProfileRun) -> list[Finding]:
    flow, patterns, taken = Flow(run.ops), Patterns(run.sites), set[int]()
    waits = list(_waits(run))
    host_ms = max(run.steady_idle_ms - sum(lead.ms for lead in waits), 0)
    leads: list[Lead] = []
    by_op = (_each_op(run, rule) for rule in _RULES)
    for search in (_attention(run, flow), _absorbed(run, patterns), *by_op, _chains(run, flow, taken)):
        for lead in search:
            if lead.ms > 0 and taken.isdisjoint(lead.ops):
                taken.update(lead.ops)
                leads.append(lead._replace(ms=max(lead.ms, lead.launches * host_ms / run.launches)))
    findings = _gathered(run, [*_with_patterns(run, leads, patterns), *waits])
    if run.launches >= _FEWEST_LAUNCHES and host_ms > 0.1 * run.busy_ms:
        text = f"The card waits for the host between {run.launches:,} launches"
        findings.append(Finding("launches", host_ms, text, "", _REMEDIES["launches"], run.launches))
    least = max(_LEAST_SHARE * (run.wall_ms or run.busy_ms), KERNEL_MS)
    return sorted((finding for finding in findings if finding.ms >= least), key=lambda finding: -finding.ms)


def _gathered(run: ProfileRun, leads: Sequence[Lead]) -> list[Finding]:
    groups = defaultdict(list)
    for lead in leads:
        groups[lead.kind, lead.text, lead.remedy or _REMEDIES[lead.kind]].append(lead)
    findings = []
    for (kind, text, remedy), own in groups.items():
        places = Counter[str]()
        for op in (run.ops[index] for lead in own for index in lead.ops):
            places[", ".join(filter(None, (folded(op.site.path), op.site.line)))] += int(1e6 * op.ms) + 1
        where = next((place for place, _ in places.most_common() if place), "")
        findings.append(Finding(kind, sum(lead.ms for lead in own), text, where, remedy, len(own)))
    return findings


def _with_patterns(run: ProfileRun, leads: Sequence[Lead], patterns: Patterns) -> list[Lead]:
    """The chains and copies that `optimize` would remedy become one finding."""
    stakes, others, ours = Counter[str](), [], []
    for lead in leads:
        heaviest = max((run.ops[index] for index in lead.ops), key=lambda op: op.ms)
        if (name := patterns.taking(heaviest.site.path, lead.kind)) is None:
            others.append(lead)
        elif lead.kind in ("attention", "padding"):  # which are worth knowing by name
            others.append(lead._replace(remedy=_REMEDIES["pattern"]))
        else:
            ours.append(lead)
            stakes[name] += int(1e6 * lead.ms)
    text = f"megawatt has patterns for this work: {', '.join(name for name, _ in stakes.most_common())}"
    return [*others, *(lead._replace(kind="pattern", text=text) for lead in ours)]


def _attention(run: ProfileRun, flow: Flow) -> Iterator[Lead]:
    for shape, members in flow.score_matrices().items():
        ops = [run.ops[index] for index in members]
        fused = sum(run.roofline.compute_ms(op.flops, op.unit) for op in ops if op.kind == "product") / _ATTENTION_SHARE
        calls = sum("softmax" in op.name for op in ops)
        text = f"Attention writes its S × S scores, {'×'.join(map(str, shape))}, to memory"
        saved = sum(op.ms for op in ops) - max(fused, calls * LAUNCH_MS)
        yield Lead("attention", text, members, saved, sum(op.launches for op in ops) - calls)


def _absorbed(run: ProfileRun, patterns: Patterns) -> Iterator[Lead]:
    """Passes that the patterns do inside a product, so that all of their time goes."""
    losses = {op.site.path for op in run.ops if op.name == "nll_loss_backward"}
    for index, op in enumerate(run.ops):
        if op.ms and op.kind in ("pointwise", "reduction", "copy", "other"):
            pattern = patterns.taking(op.site.path, "fusion")
            if pattern == "mlp" or (pattern == "loss" and op.site.path in losses):
                yield Lead("fusion", "", [index], op.ms, op.launches)


def _chains(run: ProfileRun, flow: Flow, taken: set[int]) -> Iterator[Lead]:
    for chain in list(flow.chains(taken)):
        ops = [run.ops[index] for index in chain]
        names = [op.name for op in ops]
        listed = ", ".join(names if len(names) <= 8 else [*names[:7], "…"])
        text = f"{len(ops)} ops each make a pass over memory{' in the backward' * ops[0].is_backward}: {listed}"
        saved = sum(op.ms for op in ops) - max(run.roofline.memory_ms(flow.fused_bytes(chain)), KERNEL_MS)
        yield Lead("fusion", text, chain, saved, sum(op.launches for op in ops) - 1)


Rule = Callable[[ProfileRun, Op], tuple[str, str, float] | None]  # the kind, the text and the time saved


def _each_op(run: ProfileRun, rule: Rule) -> Iterator[Lead]:
    for index, op in enumerate(run.ops):
        if op.ms and (found := rule(run, op)) is not None:
            yield Lead(found[0], found[1], [index], found[2], op.only_moves)


def _padding(run: ProfileRun, op: Op) -> tuple[str, str, float] | None:
    if not op.unaligned:
        return None
    text = f"A product has a dimension of {op.unaligned}, which is no multiple of 8"
    return "padding", text, op.ms - max(run.floor_ms(op) / _PRODUCT_SHARE, LAUNCH_MS)


def _precision(run: ProfileRun, op: Op) -> tuple[str, str, float] | None:
    if op.kind not in ("product", "convolution") or not op.shapes.endswith("float32") or op.unit != "fp32":
        return None
    before, after = (max(run.floor_ms(op, unit), KERNEL_MS) for unit in ("fp32", "tf32"))
    return "precision", f"{op.kind.title()}s in fp32 run without tensor cores", op.ms * (1 - after / before)


def _layout(_: ProfileRun, op: Op) -> tuple[str, str, float] | None:
    if op.only_moves:
        return "layout", f"A copy of {op.shapes} changes only its layout", op.ms
    turns = sum(kernel.ms for kernel in op.kernels if re.search("nchwToNhwc|nhwcToNchw", kernel.name))
    return ("layout", "cuDNN copies convolutions' tensors to channels-last and back", turns) if turns else None


def _wave(run: ProfileRun, op: Op) -> tuple[str, str, float] | None:
    kernel, processors = max(op.kernels, key=lambda kernel: kernel.ms, default=None), run.roofline.processors
    if kernel is None or kernel.ms < 10 * KERNEL_MS or not (tiles := _tiles_of(op, kernel)):
        return None
    waves, last = math.ceil(tiles / processors), tiles % processors
    # Where many blocks share a multiprocessor, a few more are hardly felt.
    if not 0 < last <= processors / 2 or (waves > 1 and kernel.resident > 2):
        return None
    text = (
        f"{op.name} has {tiles} tiles for {processors} multiprocessors: its last wave is {last / processors:.0%} full"
    )
    return "wave", text, min(kernel.ms * (1 - tiles / processors / waves), op.ms - run.floor_ms(op))


def _tiles_of(op: Op, kernel: Kernel) -> int:
    """cuBLAS's persistent kernels have a block for each multiprocessor, and their tile in their name."""
    tile = re.match(r"nvjet_\w*?_(\d+)x(\d+)_", kernel.name)
    if tile is None or op.kind != "product" or "splitK" in kernel.name or len(op.writes[0].shape) < 2:
        return kernel.blocks
    *batch, rows, cols = op.writes[0].shape
    return math.prod(batch) * math.ceil(cols / int(tile[1])) * math.ceil(rows / int(tile[2]))


_RULES: tuple[Rule, ...] = (_padding, _precision, _layout, _wave)


def _waits(run: ProfileRun) -> Iterator[Lead]:
    """Had the host not waited, it would have been that much further ahead of the card."""
    stakes = [min(wait.ms, wait.idle_after) for wait in run.waits]
    scale = min((run.idle_ms or 0) / sum(stakes), 1) if sum(stakes) else 0
    for wait, stake in zip(run.waits, stakes, strict=True):
        op = None if wait.op is None else run.ops[wait.op]
        cause = "a synchronize" if op is None else {"_local_scalar_dense": "item()"}.get(op.name, op.name)
        text = f"The host waits for the card in {cause}{f' at {op.site.line}' if op and op.site.line else ''}"
        yield Lead("synchronisation", text, [] if wait.op is None else [wait.op], scale * stake)
