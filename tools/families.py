"""Trains a tiny model of every language model type of transformers, stock and optimized, and compares the two.

Usage: families.py [TYPE...]. With no type it rewrites benchmarks/families.json, from which the docs' table is made.
"""

import copy
import inspect
import json
import multiprocessing
import os
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
os.environ.setdefault("TRITON_INTERPRET", "1" if DEVICE == "cpu" else "0")

import tiny_models  # noqa: E402
import transformers  # noqa: E402

import megawatt  # noqa: E402
from megawatt.harness.bench import first_line  # noqa: E402
from megawatt.runtime.replay import cache as plans  # noqa: E402

RESULTS = Path(__file__).parent.parent / "benchmarks" / "families.json"
_TOLERANCE = 2e-4  # relative, in fp32
# An op that shows that a pattern's kernels have run.
_OP_OF_PATTERN = {
    "norm": "_norm", "rope": "rope", "attention": "attention", "mlp": "mlp", "loss": "cross_entropy", "experts": "moe",
    "recurrent": "causal_conv1d",
}  # fmt: skip


class Verdict(NamedTuple):
    head: str
    name: str
    status: str  # "ok", "not built", "WRONG" or "CRASH"
    gains: tuple[str, ...] = ()
    has_experts: bool = False
    note: str = ""


def judged(head: str, name: str) -> Verdict:
    reasons = []
    for stock in tiny_models.candidates(head, name):
        try:
            if isinstance(stock, Exception):
                raise stock
            ours, expected = copy.deepcopy(stock).to(DEVICE), _step(stock.to(DEVICE))
            if not all(x.isfinite().all() for x in expected.values()):
                raise ValueError("its stock loss or gradients are not finite")
        except Exception as error:
            reasons.append(first_line(error))
        else:
            return _compare(Verdict(head, name, "ok"), ours, expected)
    return Verdict(head, name, "not built", note=reasons[0])


def _compare(verdict: Verdict, model: Any, expected: dict[str, torch.Tensor]) -> Verdict:
    """Compares two training steps with `expected`. The second has its layers recorded."""
    typical = torch.stack([x.norm() for x in expected.values()]).median()  # some gradients are nothing but noise
    try:
        with megawatt.use_backend("triton"), mock.patch.object(plans, "_PLAIN_CALLS", 0):
            megawatt.optimize(model)
            steps = [_step(model), _step(model)]
    except Exception as error:
        traceback.print_exc()
        return verdict._replace(status="CRASH", note=first_line(error))
    for found in steps:
        if found.keys() != expected.keys():
            return verdict._replace(status="WRONG", note=f"only one has gradients of {found.keys() ^ expected.keys()}")
        for name, x in expected.items():
            if not (error := (found[name] - x).norm() / (x.norm() + 0.1 * typical)) <= _TOLERANCE:
                return verdict._replace(status="WRONG", note=f"{name} is off by {error:.1e}")
    ran = megawatt.explain(model).backends
    gains = tuple(pattern for pattern, part in _OP_OF_PATTERN.items() if any(part in op for op in ran))
    return verdict._replace(gains=gains, has_experts=any("expert" in name for name in expected))


def _step(model: Any) -> dict[str, torch.Tensor]:
    """Returns the loss and the gradients, on a batch with padding."""
    torch.manual_seed(1)
    tokens = torch.randint(3, tiny_models.VOCABULARY, (2, 12)).to(DEVICE)
    mask = torch.arange(12, device=DEVICE) < torch.tensor([[12], [9]], device=DEVICE)
    inputs = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    model.zero_grad()
    loss = model(
        **inputs, **{"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    ).loss
    loss.backward()
    return {"the loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def _check_quietly(kind: tuple[str, str]) -> Verdict:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    with warnings.catch_warnings(action="ignore"):
        return judged(*kind)


def main(names: list[str]) -> int:
    kinds, verdicts = [kind for kind in tiny_models.types() if kind[1] in names or not names], []
    if unknown := set(names) - {name for _, name in kinds}:
        sys.exit(f"transformers {transformers.__version__} has no language model of type {', '.join(sorted(unknown))}")
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 12), multiprocessing.get_context("spawn")) as pool:
        for verdict in pool.map(_check_quietly, kinds):
            print(verdict.head, verdict.name, verdict.status, *verdict.gains, verdict.note, flush=True)
            verdicts.append(verdict)
    if not names:
        header = json.dumps({"transformers": transformers.__version__, "device": DEVICE})[:-1]
        lines = ",\n".join(f" {json.dumps(verdict._asdict())}" for verdict in verdicts)
        RESULTS.write_text(f'{header}, "types": [\n{lines}\n]}}\n', encoding="utf-8")
    return any(verdict.status in ("WRONG", "CRASH") for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
