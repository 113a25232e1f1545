"""Rewrites the generated parts of the docs, from the committed benchmark results and the ops' specs."""

import inspect
import itertools
import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from megawatt.harness.check import backends_of
from megawatt.harness.results import COLUMNS, Results, Row, Table
from megawatt.lab.figures import LabResults
from megawatt.measure.charts import GREY, Bar, BarSegment, bars
from megawatt.ops.spec import all_specs

ROOT = Path(__file__).resolve().parent.parent
RUN = Results.load(ROOT / "benchmarks" / "h200.json")
TABLES = {table.name: table for table in RUN.tables}
OPS = Results.load(ROOT / "benchmarks" / "ops.json").tables
SCOREBOARD = ROOT / "docs" / "scoreboard.svg"
DENSE_SHAPES = 6  # the first of attention's benchmarks
MEASURES = {"ms": "speed", "gib": "less memory", "joules": "less energy"}
LONGEST_BAR = 3
HEADLINE_JOBS = {
    "sft": "[Fine-tune](docs/finetuning.md) with TRL and LoRA",
    "qlora-8b": "Fine-tune in [4 bits](docs/quantised.md)",
    "checkpointed": "[Train](docs/training.md) all weights",
    "own-gpt": "Train [your own model](docs/own-models.md)",
    "grpo": "[RL](docs/finetuning.md#rollouts) with GRPO",
    "decode": "[Chat](docs/generation.md)",
    "moe-train": "Train a [sparse model](docs/experts.md)",
    "moe-decode": "Chat with one",
    "hybrid-train": "Train a [hybrid model](docs/recurrent.md)",
    "hybrid-decode": "Chat with one",
    "sdxl": "Denoise an [image](docs/diffusion.md), U-Net",
    "flux": "Denoise an image, Transformer",
    "wan": "Denoise a video",
}


def grid(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def fastest_peer(table: Table) -> Row | None:
    return min((row for row in table.rows if row.role == "peer" and row.ms), key=lambda row: row.ms, default=None)


def named(table: Table, contender: str) -> Row | None:
    return next((row for row in table.rows if row.contender == contender), None)


def machine() -> str:
    versions = ", ".join(f"{name} {version}" for name, version in RUN.versions.items())
    cells = [RUN.card, f"{RUN.bytes_per_second / 1e12:.2f}", f"{RUN.flops_per_second / 1e12:.0f}", versions]
    return grid(["GPU", "copy, TB/s", "GEMM in bf16, TFLOP/s", "with"], [cells])


def leads(table: Table) -> list[tuple[float, str] | None]:
    """Returns, for each measure, the best peer's figure over ours and that peer; or None if it was not measured."""
    ours, peers = named(table, "megawatt"), [row for row in table.rows if row.role == "peer" and row.ms]
    return [
        min(((getattr(p, f) / own, p.contender) for p in peers if getattr(p, f)), default=None)
        if (own := getattr(ours, f))
        else None
        for f in MEASURES
    ]


def job_row(job: str, table: Table) -> list[str]:
    def cell(lead: tuple[float, str] | None) -> str:
        if lead is None:
            return ""
        ratio, peer = lead
        text = f"{ratio:.2f}×" if round(ratio, 2) >= 1 else f"**{ratio:.2f}×, a loss**"
        return text if peer == fastest else f"{text} ({peer})"

    fastest = fastest_peer(table).contender
    model = table.shape.partition(",")[0].replace(" shape", "").replace(" of the ", " of ")
    return [job, model, fastest, *map(cell, leads(table)), f"`{table.name}`"]


def headlines() -> str:
    columns = [f"On an {RUN.card}", "model", "best peer", *MEASURES.values(), "`megawatt bench`"]
    return grid(columns, (job_row(job, TABLES[name]) for name, job in HEADLINE_JOBS.items()))


def scoreboard() -> str:
    rows = []
    for table in TABLES.values():
        has_other_peers = any(row.role == "peer" and not row.contender.startswith("stock") for row in table.rows)
        if not (has_other_peers and all(ratios := leads(table))):  # stock alone would flatter a workload
            continue
        for colour, (ratio, peer) in enumerate(ratios):
            pieces = [BarSegment(min(ratio, 1), GREY), BarSegment(min(max(ratio - 1, 0), LONGEST_BAR - 1), colour)]
            text = f"{ratio:.2f}× {peer}" + ", a loss" * (round(ratio, 2) < 1)
            rows.append(Bar(table.name * (colour == 0), pieces, text))
    caption = f"Grey is the peer's level, and colour what we gain. Bars are cut at {LONGEST_BAR}×."
    return bars(
        f"megawatt over the best peer, on an {RUN.card}", rows, zip(MEASURES.values(), itertools.count()), caption
    )


def families() -> str:
    stored, patterns = (
        json.loads((ROOT / "benchmarks" / "families.json").read_bytes()),
        ("norm", "rope", "attention", "mlp", "loss", "experts", "recurrent"),
    )
    groups, unbuilt = defaultdict(list), []
    for each in stored["types"]:
        name = f"`{each['name']}`" + " (masked)" * (each["head"] == "masked") + " (experts)" * each["has_experts"]
        (unbuilt if each["status"] == "not built" else groups[tuple(p in each["gains"] for p in patterns)]).append(name)
    ranked = sorted(groups.items(), key=lambda item: (sum(item[0]), item[0]), reverse=True)
    table = grid(
        [*patterns, "types"], ([*("yes" * gain for gain in gains), ", ".join(names)] for gains, names in ranked)
    )
    statuses = Counter(each["status"] for each in stored["types"])
    three = sum(len(names) for gains, names in groups.items() if gains[0] and gains[2] and gains[4])
    built = sum(map(len, groups.values()))
    where = "in the interpreter" if stored["device"] == "cpu" else "on a GPU"
    return (
        f"With `transformers` {stored['transformers']}, {where}: {statuses['ok']} of the {built} "
        f"that could be built agree with stock, and {three} gain norm, attention and loss together."
        f"\n\n{table}\n\nNot tried, since no tiny model could be built that trains in stock: {', '.join(unbuilt)}."
    )


def in_full(table: Table) -> str:
    """Returns the table without its empty columns, such as the ratio where there is no peer."""
    columns = [column for column in zip(COLUMNS, *map(table.cells, table.rows), strict=True) if any(column[1:])]
    titles, *rows = zip(*columns, strict=True)
    return f"**{table.name}**: {table.shape}; {table.mode}.\n\n{grid(titles, rows)}"


def tables(*names: str) -> str:
    return "\n\n".join(in_full(TABLES[name]) for name in names)


def op_tables() -> str:
    sections = []
    for name in all_specs():
        rows = []
        for table in (table for table in OPS if table.name == name):
            peer, yardstick = fastest_peer(table), next((row for row in table.rows if row.role == "yardstick"), None)
            for row in table.rows:
                if row.role == "ours" or (row.role == "vendor" and "default" in row.note):
                    _, ms, ratio, share, host_ms, gib, joules, note = table.cells(row)
                    mark = f"{yardstick.ms / row.ms:.0%}" if yardstick else ""
                    backend = row.contender.removeprefix("megawatt, ")
                    best = f"{peer.contender}, {peer.ms:.3g}" if peer else ""
                    rows.append(
                        [table.shape, table.mode, backend, ms, best, ratio, share, mark, host_ms, gib, joules, note]
                    )
        columns = [
            "shape",
            "",
            "backend",
            "ms",
            "best peer, ms",
            "ratio",
            "of limit",
            "of yardstick",
            "host ms",
            "GiB",
            "J",
            "",
        ]
        if rows:
            sections.append(f"### {name}\n\n{grid(columns, rows)}")
    return "\n\n".join(sections)


def attention_means() -> str:
    def mean(backend: str, peer: str, mode: str) -> str:
        tables = [t for t in OPS if t.name == "attention" and t.mode == mode][:DENSE_SHAPES]
        ratios = [named(table, peer).ms / named(table, f"megawatt, {backend}").ms for table in tables]
        return f"{statistics.geometric_mean(ratios):.2f}×"

    peers = ("FlashAttention-2", "cuDNN")
    ways = itertools.product(("sm90", "triton"), ("forward", "forward + backward"))
    return grid(
        ["backend", "", *peers], ([backend, mode, *(mean(backend, p, mode) for p in peers)] for backend, mode in ways)
    )


def op_reference() -> str:
    sections = []
    for name, spec in all_specs().items():
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(spec.op).parameters.values()]
        call = f"```text\n{name}{inspect.Signature(parameters)}\n```"
        text = re.sub(r"(?<= )\*(?= )", "×", inspect.getdoc(spec.op))
        sections.append(f"### {name}\n\n{call}\n\n{text}\n\nBackends: {', '.join(backends_of(spec))}.")
    return "\n\n".join(sections)


PARTS = {
    part.__name__: part for part in (machine, headlines, tables, op_tables, attention_means, op_reference, families)
}


def regenerated(text: str) -> str:
    """Rewrites what follows each `<!-- generated: PART [ARGUMENT...] -->`, up to `<!-- end -->`."""

    def rewritten(found: re.Match[str]) -> str:
        part, *arguments = found[1].split()
        return f"<!-- generated: {found[1]} -->\n{PARTS[part](*arguments)}\n<!-- end -->"

    return re.sub(r"<!-- generated: ([\w\s-]+?) -->.*?<!-- end -->", rewritten, text, flags=re.DOTALL)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def plots() -> dict[Path, str]:
    return {
        ROOT / "docs" / "lab" / name: text
        for name, text in LabResults.load(ROOT / "benchmarks" / "lab.json").plots().items()
    }


if __name__ == "__main__":
    SCOREBOARD.write_text(scoreboard(), encoding="utf-8")
    for path, text in plots().items():
        path.write_text(text, encoding="utf-8")
    for page in pages():
        page.write_text(regenerated(page.read_text(encoding="utf-8")), encoding="utf-8")
