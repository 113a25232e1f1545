"""Kernels in a real trace are attributed to their ops. tools/planted_faults.py checks the estimated savings."""

import pytest
import torch
from tiny import batch, twins

import megawatt
from megawatt.cli import main

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("optimized", [False, True])
def test_each_kernel_of_a_step_has_its_op_and_module(optimized):
    model, inputs = twins(dtype=torch.bfloat16)[optimized], batch() | {"use_cache": False}
    state = torch.cuda.get_rng_state()
    report = megawatt.profile(lambda: model(**inputs).loss.backward())
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert "kernel" not in [kind.name for kind in report.kinds]
    assert any(op.name == "megawatt.norm_backward" for op in report.ops) == optimized
    assert report.modules[0].name == "LlamaForCausalLM"
    assert (report.is_estimate, report.total.bound) == (False, "launch-bound")
    assert min(report.peak_gib, report.joules, report.idle_ms) > 0


def test_compiled_code_stays_compiled_and_a_graph_s_kernels_are_listed():
    x, fused = torch.randn(1 << 24, device="cuda"), torch.compile(lambda x: x.sin().cos() + 1)
    (op,) = megawatt.profile(fused, x).ops
    assert (op.name[:7], op.bytes, op.bound) == ("triton_", 2 * x.nbytes, "memory-bound")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.sin_()
    assert [(op.calls, op.bytes) for op in megawatt.profile(graph.replay).ops] == [(1, None)]


def test_a_script_s_wait_is_found_at_its_line(tmp_path):
    lines = (
        "import torch",
        "a = torch.randn(2048, 2048, device='cuda')",
        "for _ in range(9):",
        "    (a @ a)[0, 0].item()",
    )
    (script := tmp_path / "waits.py").write_text("\n".join(lines))
    assert main(["profile", str(script), "--output", str(tmp_path / "waits.json")]) == 0
    findings = megawatt.Profile.load(tmp_path / "waits.json").findings
    assert any("item() at waits.py:4" in finding.text for finding in findings)
