"""Runs the whole-model benchmarks on tiny shapes."""

from support import DEVICE

from megawatt.harness import (
    models,
    workloads,
)
from megawatt.harness.contenders import Selection
from megawatt.harness.interleaving import Budget
from megawatt.measure.roofline import published

SMALL = models.TINY | {"head_dim": 32, "tie_word_embeddings": False, "initializer_range": 0.1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def bench(name, *contenders):
    table = workloads.WORKLOADS[name](name, published(), Selection(contenders or ("stock", "megawatt")))
    return {row.contender: row for row in table.rows}


def shrink(monkeypatch, jobs, name, **changes):
    job = jobs[name]
    shape = job.architecture.shape | SMALL | (EXPERTS if "moe" in name else {})
    small = {"architecture": job.architecture._replace(shape=shape), "device": DEVICE, "budget": Budget(2)}
    monkeypatch.setitem(jobs, name, job._replace(**small | changes))


def assert_timed(rows):
    assert all(row.ms > 0 and not row.wrong for row in rows.values()), rows


def assert_wrong(row):
    assert (row.wrong, row.ms, row.note[:5]) == (True, None, "WRONG")
