"""The `check`, `bench` and `tune` commands. They import late, since Triton reads its settings at import."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megawatt.cli.terminal import UsageError, announce, can_write, grid, new_console, new_progress, select_names
from megawatt.runtime.cache import save_file
from megawatt.runtime.device import interpreting

if TYPE_CHECKING:
    from rich.console import Console

    from megawatt.harness.results import Table


def check(arguments: argparse.Namespace) -> int:
    """Check every op, on every backend of this machine, against a float64 reference."""
    from megawatt.harness.check import Outcome, check_case, planned_checks
    from megawatt.ops.spec import all_specs

    requested = _expand_op_files(arguments.names)
    specs, device = all_specs(), "cuda" if torch.cuda.is_available() else "cpu"
    plan = list(planned_checks([specs[name] for name in select_names(requested, specs)], device))
    outcomes: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    with new_progress() as progress:
        task = progress.add_task("", total=len(plan))
        for spec, case, backend, dtype in plan:
            announce(progress, task, f"{spec.name} on {backend}")
            outcomes[spec.name, backend].append(check_case(spec, case, backend, dtype, device))
            progress.advance(task)
    rows, failed = [], []
    for (op, backend), group in outcomes.items():
        ran = [outcome for outcome in group if outcome.refusal is None]
        wrong = [outcome for outcome in ran if outcome.failures]
        failed += wrong
        worst = max((error.used for outcome in ran for error in outcome.errors), default=None)
        status = f"{len(wrong)} FAILED" if wrong else "ok" if ran else "not available here"
        rows.append([op, backend, f"{len(ran)} of {len(group)}", "" if worst is None else f"{worst:.0%}", status])
    console = new_console()
    console.print(
        f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU, with Triton in its interpreter'}"
    )
    console.print(grid(("op", "backend", "cases run", "worst error / tolerance", ""), rows))
    for outcome in failed:
        errors = ", ".join(f"{e.name} is off by {e.ours:.1e} (PyTorch: {e.baseline:.1e})" for e in outcome.failures)
        console.print(f"{outcome.op} on {outcome.backend}, {outcome.case}, {outcome.dtype}: {errors}", soft_wrap=True)
    return 1 if failed else 0


def bench(arguments: argparse.Namespace) -> int:
    """Benchmark ops and whole-model workloads against each installed peer library."""
    from megawatt.harness.bench import bench_case
    from megawatt.harness.contenders import Selection, known_names
    from megawatt.harness.results import COLUMNS, Results, installed_versions
    from megawatt.harness.workloads import WORKLOADS
    from megawatt.measure.roofline import measured
    from megawatt.ops.spec import all_specs

    requested, specs = _expand_op_files(arguments.names), all_specs()
    names = select_names(requested, [*specs, *WORKLOADS])
    known = known_names(peer.name for spec in specs.values() for peer in spec.peers)
    selection = Selection(tuple(select_names(arguments.contenders, known)))
    path = None if arguments.json in (None, "-") else Path(arguments.json)
    if path is not None and (not can_write(path) or arguments.json in (*specs, *WORKLOADS)):
        raise UsageError(f"--json needs a file that can be written, after any names, and got {arguments.json!r}")
    if not torch.cuda.is_available():
        raise UsageError(
            "bench needs a CUDA GPU, and none was found; `megawatt check` and `megawatt demo` run without one"
        )
    roofline = measured(torch.cuda.current_device())
    results = Results(roofline.card, roofline.bytes_per_second, roofline.rate("bf16"), installed_versions())
    jobs: list[tuple[str, Callable[[], Iterable[Table]]]] = []
    for name in names:
        if name in specs:
            jobs += [
                (f"{name}, {case.name}", partial(bench_case, specs[name], case, roofline, selection))
                for case in specs[name].benchmarks
            ]
        else:
            jobs.append((name, partial(lambda name: [WORKLOADS[name](name, roofline, selection)], name)))
    console = new_console(stderr=arguments.json == "-")
    tb_per_second, tflops = results.bytes_per_second / 1e12, results.flops_per_second / 1e12
    console.print(f"{results.card}: {tb_per_second:.2f} TB/s in a copy, {tflops:.0f} TFLOP/s in a bf16 GEMM")
    with new_progress() as progress:
        task = progress.add_task("", total=len(jobs))
        for label, job in jobs:
            announce(progress, task, label)
            for table in (table for table in _until_out_of_memory(job, label, console) if table.rows):
                results.tables.append(table)
                progress.stop()
                console.print(f"\n{table.name}, {table.shape}: {table.mode}", style="bold", soft_wrap=True)
                console.print(grid(COLUMNS, map(table.cells, table.rows)))
                progress.start()
                if path is not None:  # after each table, so that an interrupted run keeps what it measured
                    save_file(path, f"{results.to_json()}\n".encode())
            progress.advance(task)
    if arguments.json == "-":
        print(results.to_json())
    return 1 if any(row.wrong for table in results.tables for row in table.rows) else 0


def _until_out_of_memory(job: "Callable[[], Iterable[Table]]", label: str, console: "Console") -> "Iterator[Table]":
    """Yields a job's tables. The shapes are sized for an H200, so on a smaller GPU the run must go on without some."""
    from megawatt.harness.training import release_memory

    try:
        yield from job()
        return
    except torch.OutOfMemoryError:
        console.print(f"\n{label}: left out, since it does not fit in this GPU's free memory", soft_wrap=True)
    release_memory()  # only here, since the exception's traceback held the job's tensors


def tune(arguments: argparse.Namespace) -> int:
    """Time the kernels' configs on this GPU, and store the fastest in your cache folder."""
    from megawatt.harness.tune import Autotuner
    from megawatt.ops.spec import all_specs
    from megawatt.runtime import tuning
    from megawatt.runtime.device import device_info, why_no_triton

    names = select_names(
        _expand_op_files(arguments.names), [name for name, spec in all_specs().items() if spec.exercises]
    )
    if not torch.cuda.is_available():
        raise UsageError("tune needs a CUDA GPU, and none was found")
    probe = torch.empty(0, device="cuda")
    if (reason := "TRITON_INTERPRET is set" if interpreting() else why_no_triton(probe)) is not None:
        raise UsageError(f"tune cannot run kernels here: {reason}")
    gpu, rows = device_info(probe), []
    path = tuning.store(gpu, {})  # a folder that cannot be written should not cost the whole search
    search = Autotuner(gpu, names, [Path(name) for name in arguments.names if name.endswith(".py")])
    if not search.choices:
        raise UsageError(f"no launcher of {', '.join(names)} picks a config with megawatt.extend.tuned")
    with new_progress() as progress:
        task = progress.add_task("", total=len(search.builds))
        announce(progress, task, "compiling")
        for _ in search.compile():
            progress.advance(task)
        progress.reset(task, total=len(search.choices))
        for key in search.choices:
            announce(progress, task, key)
            result = search.decide(key)
            tuning.store(gpu, {key: result.best})  # so that an interrupted run keeps what it found
            settings = ", ".join(f"{name} {value}" for name, value in result.best._asdict().items() if value)
            rows.append([key, f"{result.timed} of {result.candidates}", f"{result.speedup:.2f}×", settings])
            progress.advance(task)
    console = new_console()
    console.print(grid(("tuning key", "configs timed", "speedup over the default", ""), rows))
    console.print(f"Stored for the {gpu.name} in {path}", soft_wrap=True)
    return 0


def _expand_op_files(names: Sequence[str]) -> list[str]:
    """Replaces each .py file among the names with the ops that it defines, which runs the file."""
    from megawatt.extend.files import ops_of

    expanded = []
    for name in names:
        if not name.endswith(".py"):
            expanded.append(name)
        elif not Path(name).is_file():
            raise UsageError(f"there is no file {name!r}")
        elif defined := ops_of(Path(name)):
            expanded += defined
        else:
            raise UsageError(f"{name} defines no op with megawatt.extend.define")
    return expanded
