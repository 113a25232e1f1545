"""Checks the profiler on a GPU: programs with one fault each, before and after its remedy, and three stock workloads.

Usage: planted_faults.py [faults | train | decode | unet]...
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import megawatt
from megawatt.harness import decoding, models
from megawatt.harness.denoisers import NETWORKS
from megawatt.harness.jobs import JOBS
from megawatt.harness.training import Trainer
from megawatt.harness.workloads import step_flops
from megawatt.lab.kernel import tiled_gemm
from megawatt.measure.roofline import fp32_matmul_precision
from megawatt.measure.timing import wall_ms

Program = Callable[[], Any]
randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def faults() -> Iterator[tuple[str, Program, Program]]:
    """Yields a finding's kind, a program with that fault, and the fixed program. Each also does some sound work."""
    a, b = randn(4096, 4096), randn(4096, 4096)
    x = randn(1 << 26)

    def chain(x: torch.Tensor) -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x * x * x)))

    yield "fusion", lambda: (a @ b, chain(x)), lambda fused=torch.compile(chain): (a @ b, fused(x))  # noqa: B008

    q, k, v = randn(3, 4, 16, 2048, 64)
    fused = partial(F.scaled_dot_product_attention, q, k, v)
    yield "attention", lambda: (a @ b, (q @ k.mT / 8).softmax(-1) @ v), lambda: (a @ b, fused())

    hidden, odd, padded = randn(4096, 768), randn(50257, 768), randn(50304, 768)
    yield "padding", lambda: (a @ b, F.linear(hidden, odd)), lambda: (a @ b, F.linear(hidden, padded))

    long_k = randn(2064, 16384)
    tiled = partial(tiled_gemm, rows=256, cols=128)
    yield "wave", lambda: (a @ b, tiled(long_k, long_k)), lambda: (a @ b, tiled(long_k[:2048], long_k[:2048]))

    wide = a.float()

    def in_tf32() -> Any:
        with fp32_matmul_precision("tf32"):
            return a @ b, wide @ wide

    yield "precision", lambda: (a @ b, wide @ wide), in_tf32

    tall = randn(16384, 4096)
    yield "layout", lambda: tall.T.contiguous().T @ b, lambda: tall @ b

    small = randn(2048, 2048)

    def losses(read: Callable[[torch.Tensor], Any]) -> list[Any]:
        return [read((small @ small @ small @ small)[0, 0]) for _ in range(50)]

    yield "synchronisation", lambda: losses(torch.Tensor.item), lambda: torch.stack(losses(lambda loss: loss)).tolist()

    stock, ours = (models.llama(models.LLAMA_1B | {"num_hidden_layers": 2}, "cuda", torch.bfloat16) for _ in range(2))
    tokens = torch.randint(1000, (4, 2048), device="cuda")

    def step(model: Any) -> None:
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    yield "pattern", partial(step, stock), partial(step, megawatt.optimize(ours))


def steady_ms(program: Program) -> float:
    return statistics.median([wall_ms(program) for _ in range(15)][4:])


def check_faults() -> Iterator[bool]:
    print("| fault | ranked first | predicted saving, ms | measured |\n| --- | --- | --- | --- |")
    for kind, faulty, fixed in faults():
        first, saved = next(iter(megawatt.profile(faulty).findings), None), steady_ms(faulty) - steady_ms(fixed)
        print(f"| {kind} | {first and first.kind} | {first.ms if first else 0:.3g} | {saved:.3g} |")
        yield first is not None and first.kind == kind and saved / 2 <= first.ms <= 2 * saved
    a = randn(8192, 8192)
    findings = megawatt.profile(torch.mm, a, a).findings
    print(f"A clean matmul of 8192³ has {len(findings)} findings.")
    yield not findings


def check_workload(name: str) -> Iterator[bool]:
    if name == "train":
        model, batch = JOBS[name].model(), JOBS[name].batch()
        report = megawatt.profile(Trainer(model).step, batch)
        flops = report.total.flops / step_flops(model, batch)
        print(f"train: the FLOPs are {flops:.2%} of the formula's")
        yield abs(flops - 1) <= 0.02
    elif name == "decode":
        model = models.llama(models.LLAMA_1B, "cuda", torch.bfloat16).eval()
        report = megawatt.profile(decoding.generation(model, decoding.random_prompt(model, 1, 32), {}))
    else:
        with torch.no_grad():
            report = megawatt.profile(NETWORKS[name].model(), **NETWORKS[name].arguments())
    # A kernel that no op accounts for has no shapes.
    share = sum(op.ms for op in report.ops if op.detail) / report.total.ms
    print(f"{name}: the ops' times are {share:.1%} of the {report.total.ms:.1f} ms that the GPU is busy\n{report}")
    yield abs(share - 1) <= 0.05


if __name__ == "__main__":
    names = sys.argv[1:] or ["faults", "train", "decode", "unet"]
    verdicts = [ok for name in names for ok in (check_faults() if name == "faults" else check_workload(name))]
    sys.exit(not all(verdicts))
