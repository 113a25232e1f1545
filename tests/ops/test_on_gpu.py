"""Tests of what only a GPU can show: huge tensors and grids, assertions, streams, graphs and processes."""

import os
import subprocess
import sys

import pytest
import torch
from sanitizer import HOPPER_ATTENTION, HOPPER_RECURRENCE, assert_clean, each_tool
from support import SPECS, assert_values, every_op, randn, tensor, zeros

import megawatt
from megawatt import ops
from megawatt.harness.check import run_forward_backward
from megawatt.measure.roofline import fp32_matmul_precision
from megawatt.runtime.device import is_hopper

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_forced")]
BF16 = torch.bfloat16


def python(program, **variables):
    header = "import torch; from megawatt import compat, ops; torch.set_default_device('cuda')\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MEGAWATT_BACKEND": "triton"} | variables
    command = [sys.executable, "-c", header + program]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def assert_tail_matches(call, x, tail=1):
    """Asserts that the last rows of a huge call equal those rows run alone, forward and backward."""
    results = []
    for rows in (x, x[-tail:].clone()):
        y = call(rows.requires_grad_())
        results.append([result[-tail:].clone() for result in (y, *torch.autograd.grad(y, rows, y.detach()))])
        del y
    torch.testing.assert_close(*results)


def _selection_matrix(rows, cols):
    """Returns a weight whose matmuls are exact, so that the order of summation cannot matter."""
    return torch.eye(max(rows, cols), dtype=BF16, device="cuda")[-rows:, -cols:].contiguous()


def _packed_attention(x):
    rows, ends = x.flatten(0, 1), torch.arange(len(x) + 1, device="cuda", dtype=torch.int32) * x.shape[1]
    return ops.attention_varlen(rows, rows, rows, ends, causal=True).view(x.shape)


def _loss_per_row(x):
    return ops.linear_cross_entropy(x, _selection_matrix(64, 4096), zeros(len(x)).long() + 5, reduction="none")


HUGE = {
    "rms_norm": (ops.rms_norm, (524_289, 4096)),
    "add_layer_norm": (lambda x: ops.add_layer_norm(x, x)[0], (524_289, 4096)),
    "add_rms_norm": (lambda x: ops.add_rms_norm(x, x)[0], (524_289, 4096)),
    "layer_norm": (ops.layer_norm, (524_289, 4096)),
    "geglu": (lambda x: ops.geglu(x, x), (524_289, 4096)),
    "swiglu": (lambda x: ops.swiglu(x, x), (524_289, 4096)),
    "softmax": (ops.softmax, (524_289, 4096)),
    "cross_entropy": (lambda x: ops.cross_entropy(x, zeros(len(x)).long() + 5, reduction="none"), (16_385, 131_072)),
    "rope": (lambda x: ops.rope(x, x[:, :1], zeros(128, 128) + 0.5, zeros(128, 128) + 0.25)[0], (4097, 32, 128, 128)),
    "attention": (lambda x: ops.attention(x, x, x, causal=True), (4097, 32, 128, 128)),
    "attention_varlen": (_packed_attention, (4097, 128, 32, 128)),
    "qkv": (lambda x: ops.qkv(x, *[_selection_matrix(128, 4096)] * 3)[2], (524_289, 4096)),
    "mlp": (
        lambda x: ops.mlp(x, _selection_matrix(4096, 512), None, _selection_matrix(512, 4096), None),
        (524_289, 512),
    ),
    "gated_mlp": (
        lambda x: ops.gated_mlp(x, *[_selection_matrix(4096, 512)] * 2, _selection_matrix(512, 4096)),
        (524_289, 512),
    ),
    "linear_cross_entropy": (_loss_per_row, (524_289, 4096)),
    "conv_group_norm": (
        lambda x: ops.conv_group_norm(x, _selection_matrix(64, 64)[..., None], None, 4),
        (1_048_577, 64, 32),
    ),
}


@pytest.mark.whole_gpu
@pytest.mark.parametrize("name", HUGE)
def test_offsets_past_32_bits(name):
    call, shape = HUGE[name]
    assert_tail_matches(call, torch.randn(shape, dtype=BF16, device="cuda"))


@pytest.mark.parametrize("shape", [(65_536, 1, 4, 16), (1, 65_536, 4, 16)])
def test_grids_past_65535(shape):
    q = randn(*shape, dtype=BF16, grad=True)
    halves = [
        run_forward_backward(lambda q: ops.attention(q, q, q).square().sum(), {"q": x})["dq"]
        for x in (q, *q.chunk(2, shape.index(65_536)))
    ]
    torch.testing.assert_close(halves[0], torch.cat(halves[1:], shape.index(65_536)))


def test_80000_packed_sequences():
    q = randn(80_000 * 3, 1, 16, dtype=BF16)
    packed = ops.attention_varlen(q, q, q, torch.arange(80_001, device="cuda") * 3, causal=True)
    dense = ops.attention(*[q.view(80_000, 1, 3, 16)] * 3, causal=True)
    torch.testing.assert_close(packed.view_as(dense), dense, atol=0.02, rtol=0.02)


def test_fp32_is_not_tf32_unless_allowed():
    value = 1 + 2**-12
    q, v = zeros(1, 1, 16, 16), zeros(1, 1, 16, 16) + value
    assert_values(ops.attention(q, q, v), value, atol=1e-7)
    with fp32_matmul_precision("tf32"):
        assert_values(ops.attention(q, q, v), 1, atol=0)


def test_fp16_loss_scaling_at_full_size():
    weight = zeros(32_000, 16, dtype=torch.float16, grad=True)
    x = zeros(4096, 16, dtype=torch.float16)
    x[0] = 1
    (ops.linear_cross_entropy(x, weight, zeros(4096).long()) * 65_536).backward()
    assert_values(weight.grad[1:], 5.0e-4, atol=1e-6)


@every_op
def test_never_waits_for_the_gpu_and_replays_in_a_graph(spec):
    inputs = spec.samples[0].inputs(BF16, "cuda")
    leaves = [value for value in inputs.values() if torch.is_tensor(value) and value.requires_grad]

    def step():
        out = spec.op(**inputs)
        out = out if torch.is_tensor(out) else out[0]
        return out.detach(), *torch.autograd.grad(out, leaves[:1], out.detach())

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):  # a wait would fail the capture
        captured = step()
    with torch.no_grad():
        leaves[0].mul_(0.5)
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_a_graph_replay_draws_a_new_dropout_mask():
    q, graph = randn(2, 2, 64, 16, dtype=BF16), torch.cuda.CUDAGraph()
    ops.attention(q, q, q, dropout=0.5)
    with torch.cuda.graph(graph):
        out = ops.attention(q, q, q, dropout=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


def test_bad_values_on_the_gpu_trip_an_assertion():
    calls = {
        "ops.cross_entropy(torch.zeros(2, 4), torch.tensor([0, 4]))": "target must be a class index",
        "ops.linear_cross_entropy(torch.zeros(2, 4), torch.zeros(5, 4), torch.tensor([0, -1]))": "target must be",
        "ops.attention_varlen(*[torch.zeros(8, 1, 16).half()] * 3, torch.tensor([0, 9]))": (
            "cu_seqlens must be non-decreasing"
        ),
        "x = torch.zeros(1, 8, 1, 8); ops.ssd(x, x[..., 0], x[0, 0, :, 0], x, x, cu_seqlens=torch.tensor([0, 9]))": (
            "cu_seqlens must be non-decreasing"
        ),
        "ops.grouped_matmul(torch.zeros(4, 8), torch.zeros(2, 8, 8), torch.tensor([3, 5]))": "offsets must be",
        "compat.flash_attn_with_kvcache(*[torch.zeros(1, 8, 1, 16)] * 5, cache_seqlens=torch.tensor([1]))": (
            "must stay within"
        ),
    }
    # The driver prints the message when the host waits, which a later launch that fails first would prevent.
    processes = [python(f"{call}; torch.cuda.synchronize()", CUDA_LAUNCH_BLOCKING="1") for call in calls]
    for process, message in zip(processes, calls.values(), strict=True):
        assert message in process.communicate()[0]
        assert process.returncode != 0


@each_tool
@pytest.mark.parametrize("family", dict.fromkeys(spec.op.__module__ for spec in SPECS.values()))
def test_the_sanitizer_finds_nothing_in_any_op(family, tool):
    backends = {"triton", "sm90", *["vendor"] * (tool == "memcheck")}  # racecheck itself fails on cuBLAS
    program = f"""
import contextlib, sys
from megawatt.harness.check import backends_of, run_forward_backward
from megawatt.ops.spec import all_specs
for spec in all_specs().values():
    for backend in {backends} & set(backends_of(spec)) if spec.op.__module__ == "{family}" else ():
        taken = 0
        for case in spec.samples:
            print(spec.name, backend, case.name, file=sys.stderr)  # so that a failure says where it was
            with contextlib.suppress(megawatt.Unsupported), megawatt.use_backend(backend, ops=spec.name):
                run_forward_backward(spec.op, case.inputs(torch.bfloat16, "cuda"))
                taken += 1
            if taken == 3:
                break
        assert taken or backend != "triton"
"""
    assert_clean(
        tool, program, HOPPER_ATTENTION * ("attention" in family) + HOPPER_RECURRENCE * ("recurrence" in family)
    )


def test_four_processes_share_an_empty_cache(tmp_path):
    program = "y = ops.rms_norm(torch.ones(4, 64, requires_grad=True)).sum(); y.backward(); print(round(y.item()))"
    processes = [python(program, TRITON_CACHE_DIR=str(tmp_path)) for _ in range(4)]
    assert [process.communicate()[0].split()[-1] for process in processes] == ["256"] * 4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_its_tensors_device():
    x = torch.randn(4, 64, device="cuda:1")
    torch.testing.assert_close(ops.softmax(x), x.softmax(-1))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("backend", ["vendor", "sm90"])
def test_attention_on_the_other_backends_compiles_and_takes_a_broadcast_gradient(backend):
    inputs = {"q": randn(2, 4, 512, 64, dtype=BF16, grad=True)} | {
        n: randn(2, 2, 512, 64, dtype=BF16, grad=True) for n in "kv"
    }

    def call(q, k, v):
        return ops.attention(q, k, v, causal=True).sum(dtype=torch.float32)

    expected = run_forward_backward(call, inputs)
    with megawatt.use_backend(backend):
        try:
            eager = run_forward_backward(call, inputs)
        except megawatt.Unsupported as refusal:
            pytest.skip(str(refusal))
        if not is_hopper(inputs["q"]):
            pytest.skip("under torch.compile cuDNN is offered only on Hopper")
        compiled = run_forward_backward(torch.compile(call, fullgraph=True), inputs)
    for found in (eager, compiled):
        assert all((found[name] - expected[name]).norm() < 0.02 * expected[name].norm() for name in ("dq", "dk", "dv"))


def test_a_forced_vendor_says_why_it_cannot_run():
    q = randn(1, 2, 128, 64, dtype=BF16)
    with megawatt.use_backend("vendor"), pytest.raises(megawatt.Unsupported, match="takes no option but"):
        ops.attention(q, q, q, sinks=tensor([0, 0]))
