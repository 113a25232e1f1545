"""Each planted inefficiency is found, and its remedied version has no finding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megawatt
from megawatt.harness import models
from megawatt.measure.roofline import fp32_matmul_precision, published
from megawatt.profiler.counter import Op
from megawatt.profiler.findings import findings_of
from megawatt.profiler.run import traced_run
from megawatt.profiler.sites import Sites
from megawatt.profiler.timeline import OP_RANGE_PREFIX, timeline_of


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


A, FP32, Q = meta(4096, 4096), meta(4096, 4096, dtype=torch.float32), meta(4, 16, 2048, 64)
FAULTS = {
    "fusion": (lambda: F.silu(A @ A) * (A @ A) + 1, lambda: F.silu(A @ A) @ A),
    "attention": (lambda: (Q @ Q.mT / 8).softmax(-1) @ Q, lambda: F.scaled_dot_product_attention(Q, Q, Q)),
    "padding": (lambda: F.linear(A, meta(50257, 4096)), lambda: F.linear(A, meta(50304, 4096))),
    "precision": (lambda: FP32 @ FP32, lambda: FP32 @ meta(4096, 1, dtype=torch.float32)),
    "layout": (lambda: A.T.contiguous() @ A, lambda: (A.T @ A).clone()),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_ranked_first(kind):
    faulty, remedied = map(megawatt.profile, FAULTS[kind])
    assert [finding.kind for finding in faulty.findings] == [kind]
    assert 0 < faulty.findings[0].ms < faulty.total.ms
    assert "test_findings.py" in faulty.findings[0].where
    assert faulty.findings[0].remedy in str(faulty)
    assert remedied.findings == []


def test_a_chain_saves_all_but_its_inputs_and_outputs_and_never_spans_a_gemm():
    x = meta(1 << 26)
    (finding,) = megawatt.profile(lambda: x.sin() ** 2 + x.cos() ** 2).findings[:1]
    assert finding.ms == pytest.approx(published().memory_ms(9 * x.nbytes))
    assert megawatt.profile(lambda: (y := A.sin()) + y @ A).findings == []


def test_a_classifier_is_no_attention_and_tf32_no_fault():
    assert megawatt.profile(lambda: F.linear(A, A, A[0]).softmax(-1) @ A).findings == []
    with fp32_matmul_precision("tf32"):
        assert megawatt.profile(FAULTS["precision"][0]).findings == []


def test_what_optimize_would_patch_is_one_finding():
    model = models.llama(models.LLAMA_1B | {"num_hidden_layers": 2}, "meta", torch.bfloat16)
    ids = meta(4, 4096, dtype=torch.long)
    model.set_attn_implementation("eager")
    first, second = megawatt.profile(lambda: model(ids, labels=ids).loss.backward()).findings[:2]
    assert (first.kind, second.kind) == ("attention", "pattern")
    assert first.remedy == second.remedy == "Call megawatt.optimize(model)."
    assert all(name in second.text for name in ("norm", "loss", "mlp", "rope"))
    unknown = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Softplus())
    assert [finding.kind for finding in megawatt.profile(unknown, A).findings] == ["fusion"]


class Trace:
    """Events as torch.profiler writes them, in microseconds."""

    def __init__(self):
        self.events, self.ops = [], []

    def add(self, category, name, start, length, **arguments):
        self.events.append({"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "args": arguments})

    def launch(self, op, issued, start, length, name="kernel", category="kernel", blocks_for=0, **arguments):
        key = len(self.events)
        arguments |= {"correlation": key, "External id": key}
        if op is not None:
            self.add("cpu_op", f"{OP_RANGE_PREFIX}{len(self.ops)}", issued - 1, 4 + blocks_for, **{"External id": key})
            self.ops.append(op)
        self.add("cuda_runtime", "cudaLaunch", issued, 2 + blocks_for, correlation=key)
        self.add(category, name, start, length, **arguments)

    def run(self, wall_ms):
        run = traced_run(self.ops, Sites(), published(), timeline_of(self.events))
        run.wall_ms, run.idle_ms = wall_ms, wall_ms - run.busy_ms
        return run


def test_kernels_find_their_ops_and_overlaps_count_once():
    trace = Trace()
    trace.launch(Op("first", "other", bytes=1), 0, 10, 100)
    trace.launch(Op("second", "other", bytes=1), 10, 90, 50)
    trace.launch(None, 20, 150, 5, "void at::native::(anonymous namespace)::stray<4>(int)")
    run = trace.run(0.16)
    assert [(op.name, round(1e3 * op.ms)) for op in run.ops] == [("first", 100), ("second", 30), ("stray", 5)]
    assert run.busy_ms == pytest.approx(0.135)


@pytest.mark.parametrize(("name", "ms"), [("kernel", 0.06), ("another", 0.1)])
def test_an_op_takes_its_time_from_a_lighter_trace_of_the_same_kernels(name, ms):
    full, light = Trace(), Trace()
    full.launch(Op("only", "other", bytes=1), 0, 10, 100)
    light.launch(None, 0, 10, 60, name)
    (kernel,) = timeline_of(full.events).with_times_of(timeline_of(light.events)).kernels
    assert (kernel.op, kernel.ms) == (0, pytest.approx(ms))


@pytest.mark.parametrize(("blocks", "saving"), [(133, 0.496), (264, None), (250, None)])
def test_a_last_wave_that_is_nearly_empty(blocks, saving):
    trace = Trace()
    trace.launch(None, 0, 10, 1000, grid=[blocks, 1, 1], block=[256, 1, 1], **{"shared memory": 150_000})
    found = [(finding.kind, round(finding.ms, 3)) for finding in findings_of(trace.run(1.02))]
    assert found == [("wave", saving)] * (saving is not None)


def test_a_sync_costs_the_idle_time_after_it_and_the_last_one_nothing():
    trace = Trace()
    for start in range(0, 3000, 1000):
        trace.launch(Op("mm", "other", bytes=1), start, start + 10, 700)
        item = Op("_local_scalar_dense", "other", bytes=1)
        trace.launch(item, start + 20, start + 710, 2, "Memcpy DtoH", "gpu_memcpy", blocks_for=700)
    (finding,) = findings_of(trace.run(2.75))
    assert (finding.kind, finding.count, finding.ms) == ("synchronisation", 2, pytest.approx(2 * 0.298))
    assert "item()" in finding.text


def test_a_gpu_that_waits_for_launches():
    trace = Trace()
    for start in range(0, 1000, 10):
        trace.launch(Op("add", "other", bytes=1), start, start + 5, 2)
    assert [(finding.kind, round(finding.ms, 2)) for finding in findings_of(trace.run(1.0))] == [("launches", 0.8)]
