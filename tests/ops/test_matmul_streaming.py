"""The GEMMs of a decode step of 17 to 256 rows, which are bound by reading their weights."""

import re

import pytest
import torch
from support import DEVICE, assert_accurate, randn

import megawatt
from megawatt import ops
from megawatt.ops.matmul import configs
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.engines import backends
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.op import work_of
from megawatt.runtime.device import assuming_device, is_hopper
from megawatt.runtime.launch_modes import will_be_replayed
from megawatt.runtime.offline import compiling_for
from megawatt.runtime.replay.static_graph import StaticGraph
from megawatt.runtime.targets import TARGETS


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def weights(**shapes):
    return {name: (randn(*shape) * shape[-1] ** -0.5).bfloat16() for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("arch", "rows", "weight", "expected"),
    [
        ("sm_90", 17, empty(2048, 2048), "triton"),
        ("sm_90", 128, empty(8192, 2048), "triton"),
        ("sm_90", 200, empty(2048, 8192), "vendor"),
        ("sm_90", 64, empty(128_256, 2048), "vendor"),
        ("sm_90", 64, empty(256, 2048), "vendor"),
        ("sm_90", 64, empty(2048, 2048).t(), "vendor"),
        ("sm_80", 64, empty(2048, 2048), "vendor"),
    ],
)
def test_the_engine_in_a_graph_and_outside(arch, rows, weight, expected):
    def engine():
        work = work_of(empty(rows, weight.shape[1]), weight, fused=False, precision=None)
        return next(each.name for each in backends(None, None) if each.why_slower(work) is None)

    with assuming_device(TARGETS[arch]):
        assert engine() == "vendor"
        with will_be_replayed.set_to(True):
            assert engine() == expected


@pytest.mark.usefixtures("triton_forced", "poisoned")
@pytest.mark.parametrize("name", ["linear", "qkv", "gated_mlp"])
def test_ragged_edges_and_splits(name, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(configs, "device_info", lambda _: TARGETS["sm_90"])
    elif not is_hopper(randn(1)):
        pytest.skip("needs a Hopper GPU")
    plans = []

    def plan(sm_count, m, widths, k, is_gated):
        tiles, splits = configs.streaming_tiles(32, 64, is_gated), 1 if is_gated or len(widths) > 1 else 4
        plans.append(configs.StreamingPlan(tiles, splits))
        return plans[-1]

    monkeypatch.setattr(configs, "_MIN_STREAMED_ELEMENTS", 0)
    monkeypatch.setattr(configs, "_fastest_streaming_plan", plan)
    inputs = {
        "linear": weights(x=(37, 1320), weight=(72, 1320), bias=(72,), residual=(37, 72)),
        "qkv": weights(x=(37, 264), wq=(72, 264), wk=(24, 264), wv=(24, 264), bk=(24,)),
        "gated_mlp": weights(x=(37, 136), w_gate=(264, 136), w_up=(264, 136), w_down=(40, 264)),
    }
    assert_accurate(name, inputs[name])
    assert plans


@pytest.mark.compile
@pytest.mark.parametrize(
    ("kind", "widths", "k", "kernels"), [("gate", [8192, 8192], 2048, 1), ("plain", [2048], 8192, 2)]
)
def test_the_kernels_prefetch_before_they_wait_and_do_not_spill(kind, widths, k, kernels):
    terms = [GemmTerm(empty(64, k), empty(n, k).t()) for n in widths]
    with compiling_for("sm_90") as builds:
        run_gemm("triton", terms, Epilogue(kind, [empty_matrix(terms[0].a, 64, widths[0])]))
    assert len(builds) == kernels
    assert all(each.spilled_bytes == 0 and each.shared_bytes <= TARGETS["sm_90"].shared_bytes for each in builds)
    order = [re.findall(r"CCTL\S*PF2|ACQBULK|LDG|STG", each.assembly) for each in builds]
    assert [{name[:4] for name in names[: names.index("ACQBULK")]} for names in order] == [{"CCTL"}, set()][:kernels]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [17, 64, 128])
@torch.no_grad()
def test_overlapping_kernels_in_a_graph_give_what_they_give_one_at_a_time(rows):
    layer = weights(wq=(2048, 2048), wk=(512, 2048), wv=(512, 2048), w_gate=(8192, 2048), w_down=(2048, 8192))
    wq, wk, wv, w_gate, w_down = layer.values()
    x, w_up = randn(rows, 2048).bfloat16(), w_gate.flip(0)
    assert_accurate("qkv", {"x": x, "wq": wq, "wk": wk, "wv": wv})
    assert_accurate("gated_mlp", {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down})

    def run(x, after_each=lambda: None):
        steps = (
            ops.rms_norm,
            lambda x: ops.qkv(x, wq, wk, wv)[0],
            lambda x: ops.linear(x, wq, residual=x),
            lambda x: ops.gated_mlp(x, w_gate, w_up, w_down),
        )
        for step in steps * 3:
            x = step(x)
            after_each()
        return x

    with megawatt.use_backend("triton"):
        graph = StaticGraph(run, [x.clone()], x.device)
        expected = {sign: run(sign * x, torch.cuda.synchronize) for sign in (1, -1)}
        assert all(torch.equal(graph(sign * x), expected[sign]) for sign in (1, -1) * 20)
