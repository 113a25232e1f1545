"""The `megawatt` command."""

import argparse
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table as Grid

from megawatt import __version__
from megawatt.runtime.device import HAS_TRITON, interpreting

_NO_GPU = "No GPU: PyTorch's own ops ran on the CPU, so this says nothing of megawatt's speed."


class UsageError(Exception):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if not torch.cuda.is_available() and arguments.run not in (_generate, _sample):  # real weights would take hours
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which is why commands import late
    try:
        if not HAS_TRITON:
            raise UsageError("this needs Triton, which comes with PyTorch on Linux")
        return int(arguments.run(arguments))
    except (UsageError, ModuleNotFoundError, OSError, MemoryError) as error:
        print(f"megawatt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="megawatt", description="Fused GPU kernels for the model you already have.")
    parser.add_argument("--version", action="version", version=f"megawatt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        return sub

    command(_demo).add_argument("--model", metavar="NAME_OR_PATH", help="a causal language model of transformers")
    command(_check).add_argument("names", nargs="*", metavar="OP", help="default: all")
    bench = command(_bench)
    bench.add_argument("names", nargs="*", metavar="NAME", help="ops and workloads; default: all")
    bench.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print it")
    command(_tune).add_argument("names", nargs="*", metavar="OP", help="default: all that have choices")
    generate = command(_generate)
    generate.add_argument("model", metavar="MODEL", help="the name or path of a causal language model of transformers")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--chat", action="store_true", help="put the prompt into the model's chat template")
    generate.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    generate.add_argument("--temperature", type=float, metavar="T", help="0 for greedy; default: as the model says")
    generate.add_argument("--top-p", type=float, metavar="P")
    generate.add_argument("--seed", type=int)
    generate.add_argument("--precision", choices=["int8"])
    sample = command(_sample)
    sample.add_argument("model", metavar="MODEL", help="the name or path of a pipeline of diffusers")
    sample.add_argument("prompt", metavar="PROMPT", nargs="?", help="text or a class, if the pipeline takes one")
    sample.add_argument("--output", type=Path, metavar="FILE", help="default: a new sample-N.png in this folder")
    sample.add_argument("--steps", type=int, metavar="N", help="default: as the pipeline says")
    sample.add_argument("--guidance-scale", type=float, metavar="G")
    sample.add_argument("--seed", type=int)
    return parser


def _sample(arguments: argparse.Namespace) -> int:
    """Write one picture from a diffusion pipeline, as a PNG."""
    from megawatt.harness.painting import paint

    unused = (path for count in itertools.count(1) if not os.path.lexists(path := Path(f"sample-{count}.png")))
    output = arguments.output or next(unused)
    if not _can_write(output):
        raise UsageError(f"--output needs a file that can be written, and got {str(output)!r}")
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, and got {arguments.steps}")
    options = {"num_inference_steps": arguments.steps, "guidance_scale": arguments.guidance_scale}
    try:
        picture = paint(arguments.model, arguments.prompt, arguments.seed, **options)
    except ValueError as error:
        raise UsageError(f"cannot sample from {arguments.model}: {error}") from error
    picture.save(output, format="PNG")
    print(f"Wrote {output}, {picture.width} x {picture.height}")
    if not torch.cuda.is_available():
        print(_NO_GPU)
    return 0


def _generate(arguments: argparse.Namespace) -> int:
    """Stream a model's text for a prompt, and say what it cost."""
    from megawatt.harness.writing import Writer

    given = {name: value for name in ("temperature", "top_p") if (value := getattr(arguments, name)) is not None}
    options = {"do_sample": False} if arguments.temperature == 0 else given | {"do_sample": True} if given else {}
    try:
        writer = Writer(arguments.model, arguments.precision)
        cost = writer.write(
            arguments.prompt, arguments.chat, arguments.seed, max_new_tokens=arguments.max_new_tokens, **options
        )
    except ValueError as error:
        raise UsageError(f"cannot generate with {arguments.model}: {error}") from error
    energy = "not measured" if cost.joules is None else f"{cost.joules / cost.tokens:.3g}"
    print(f"\n{cost.tokens} tokens; tokens a second: {cost.tokens / cost.seconds:.1f}; joules a token: {energy}")
    if not writer.on_gpu:
        print(_NO_GPU)
    return 0


def _demo(arguments: argparse.Namespace) -> int:
    """Train a model stock and optimized, and compare."""
    from megawatt.harness.demo import run_demo

    with _progress() as progress:
        task = progress.add_task("", total=None)
        try:
            demo = run_demo(arguments.model, lambda text: _announce(progress, task, text))
        except ValueError as error:
            if arguments.model is None:
                raise
            raise UsageError(f"cannot train {arguments.model}: {error}") from error
    both = demo.stock, demo.optimized
    rows = [
        [f"loss, step {step + 1}", *(f"{run.losses[step]:.4f}" for run in both), ""]
        for step in range(len(both[0].losses))
    ]
    if demo.stock.cost is not None and demo.optimized.cost is not None:
        for label, stock, ours in zip(
            ("ms a step", "peak GiB", "joules a step"), demo.stock.cost, demo.optimized.cost, strict=True
        ):
            rows.append(
                [label, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.0%}"]
                if stock and ours
                else [label, "not measured", "", ""]
            )
    console = _console()
    console.print(demo.optimized.explanation, "", sep="\n", soft_wrap=True)
    console.print(
        f"{demo.subject}, on {torch.cuda.get_device_name() if demo.stock.cost else 'the CPU'}", soft_wrap=True
    )
    console.print(_grid(("", "stock", "megawatt", "of stock" if demo.stock.cost else ""), rows))
    if demo.stock.cost is None:
        console.print(
            "No GPU: the Triton kernels ran in the interpreter. This shows correctness, not speed.", soft_wrap=True
        )
    console.print("The losses agree." if demo.losses_agree else "The losses DIFFER.")
    return 0 if demo.losses_agree else 1


def _check(arguments: argparse.Namespace) -> int:
    """Hold every op, on every backend of this machine, to the accuracy rule against float64."""
    from megawatt.harness.check import Outcome, check_case, planned_checks
    from megawatt.ops.spec import all_specs

    specs, device = all_specs(), "cuda" if torch.cuda.is_available() else "cpu"
    plan = list(planned_checks([specs[name] for name in _chosen(arguments.names, specs)], device))
    outcomes: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    with _progress() as progress:
        task = progress.add_task("", total=len(plan))
        for spec, case, backend, dtype in plan:
            _announce(progress, task, f"{spec.name} on {backend}")
            outcomes[spec.name, backend].append(check_case(spec, case, backend, dtype, device))
            progress.advance(task)
    rows, failed = [], []
    for (op, backend), group in outcomes.items():
        ran = [outcome for outcome in group if outcome.refusal is None]
        wrong = [outcome for outcome in ran if outcome.failures]
        failed += wrong
        worst = max((error.used for outcome in ran for error in outcome.errors), default=None)
        verdict = f"{len(wrong)} FAILED" if wrong else "ok" if ran else "not available here"
        rows.append([op, backend, f"{len(ran)} of {len(group)}", "" if worst is None else f"{worst:.0%}", verdict])
    console = _console()
    console.print(
        f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU, with Triton in its interpreter'}"
    )
    console.print(_grid(("op", "backend", "cases taken", "worst error, of allowed", ""), rows))
    for outcome in failed:
        errors = ", ".join(f"{e.name} is off by {e.ours:.1e} (PyTorch: {e.baseline:.1e})" for e in outcome.failures)
        console.print(f"{outcome.op} on {outcome.backend}, {outcome.case}, {outcome.dtype}: {errors}", soft_wrap=True)
    return 1 if failed else 0


def _bench(arguments: argparse.Namespace) -> int:
    """Time ops and whole-model workloads beside each installed peer."""
    from megawatt.harness.bench import bench_case
    from megawatt.harness.results import COLUMNS, Results, Table, installed_versions
    from megawatt.harness.workloads import WORKLOADS
    from megawatt.measure.limits import measure_limits
    from megawatt.ops.spec import all_specs

    specs = all_specs()
    names = _chosen(arguments.names, [*specs, *WORKLOADS])
    path = None if arguments.json in (None, "-") else Path(arguments.json)
    if path is not None and (not _can_write(path) or arguments.json in (*specs, *WORKLOADS)):
        raise UsageError(f"--json needs a file that can be written, after any names, and got {arguments.json!r}")
    if not torch.cuda.is_available():
        raise UsageError(
            "bench needs a CUDA GPU, and none was found; `megawatt check` and `megawatt demo` run without one"
        )
    limits = measure_limits()
    results = Results(torch.cuda.get_device_name(), *limits, installed_versions())
    jobs: list[tuple[str, Callable[[], Iterable[Table]]]] = []
    for name in names:
        if name in specs:
            jobs += [
                (f"{name}, {case.name}", partial(bench_case, specs[name], case, limits))
                for case in specs[name].benchmarks
            ]
        else:
            jobs.append((name, partial(lambda name: [WORKLOADS[name](name, limits)], name)))
    console = _console(stderr=arguments.json == "-")
    console.print(
        f"{results.card}: copies {limits[0] / 1e12:.2f} TB/s, multiplies {limits[1] / 1e12:.0f} TFLOP/s in bf16"
    )
    with _progress() as progress:
        task = progress.add_task("", total=len(jobs))
        for label, job in jobs:
            _announce(progress, task, label)
            for table in job():
                results.tables.append(table)
                progress.stop()
                console.print(f"\n{table.name}, {table.shape}: {table.mode}", style="bold", soft_wrap=True)
                console.print(_grid(COLUMNS, map(table.cells, table.rows)))
                progress.start()
                if path is not None:  # after each table, so that an interrupted run keeps what it measured
                    path.write_text(results.to_json() + "\n", encoding="utf-8")
            progress.advance(task)
    if arguments.json == "-":
        print(results.to_json())
    return 1 if any(row.wrong for table in results.tables for row in table.rows) else 0


def _tune(arguments: argparse.Namespace) -> int:
    """Time the kernels' configurations on this card, and keep the fastest in your cache folder."""
    from megawatt.harness.tune import Search
    from megawatt.ops.spec import all_specs
    from megawatt.runtime import tuning
    from megawatt.runtime.device import card_of, why_no_triton

    names = _chosen(arguments.names, [name for name, spec in all_specs().items() if spec.exercises])
    if not torch.cuda.is_available():
        raise UsageError("tune needs a CUDA GPU, and none was found")
    probe = torch.empty(0, device="cuda")
    if (reason := "TRITON_INTERPRET is set" if interpreting() else why_no_triton(probe)) is not None:
        raise UsageError(f"tune cannot run kernels here: {reason}")
    card, rows = card_of(probe), []
    path = tuning.store(card, {})  # a folder that cannot be written should not cost the whole search
    search = Search(card, names)
    with _progress() as progress:
        task = progress.add_task("", total=len(search.builds))
        _announce(progress, task, "compiling")
        for _ in search.compile():
            progress.advance(task)
        progress.reset(task, total=len(search.choices))
        for key in search.choices:
            _announce(progress, task, key)
            verdict = search.decide(key)
            tuning.store(card, {key: verdict.best})  # so that an interrupted run keeps what it found
            settings = ", ".join(f"{name} {value}" for name, value in verdict.best._asdict().items() if value)
            rows.append([key, f"{verdict.timed} of {verdict.candidates}", f"{verdict.gain:.2f}×", settings])
            progress.advance(task)
    console = _console()
    console.print(_grid(("choice", "candidates timed", "over the default", ""), rows))
    console.print(f"Stored for the {card.name} in {path}", soft_wrap=True)
    return 0


def _can_write(path: Path) -> bool:
    return not path.is_dir() and path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)


def _chosen(names: Sequence[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise UsageError(f"there is no {name!r}; choose from {', '.join(known)}")
    return list(dict.fromkeys(names or known))


def _console(stderr: bool = False) -> Console:
    # No markup: a model's name or path is text.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def _progress() -> Progress:
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), MofNCompleteColumn(), TimeElapsedColumn()
    console = _console(stderr=True)
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)


def _announce(progress: Progress, task: Any, text: str) -> None:
    if progress.disable and progress.tasks[0].description != text:
        progress.console.print(text, soft_wrap=True)
    progress.update(task, description=text)


def _grid(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(columns):
        grid.add_column(title, justify="right" if index and title not in ("", "backend") else "left")
    for row in rows:
        grid.add_row(*row)
    return grid
