"""FLOP and byte counts, and their attribution to modules. Meta tensors give them on any machine."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from torch import nn

import megawatt
from megawatt import ops
from megawatt.harness import models
from megawatt.harness.workloads import step_flops

pytestmark = pytest.mark.smoke


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("call", "flops", "moved"),
    [
        (lambda: meta(8, 64, 32) @ meta(32, 16), 2 * 512 * 32 * 16, 2 * (512 * 32 + 32 * 16 + 512 * 16)),
        (lambda: F.linear(meta(8, 32), meta(16, 32), meta(16)), 2 * 8 * 32 * 16, 2 * (256 + 512 + 16 + 128)),
        (lambda: meta(10, 6) + meta(6).expand(10, 6), 60, 2 * (60 + 6 + 60)),
        (lambda: meta(10, 6).mul_(2).t()[1:].unsqueeze(0), 60, 2 * 120),
        (lambda: torch.add(meta(7), meta(7), out=meta(7)), 7, 2 * 21),
        (lambda: meta(9).copy_(meta(9, dtype=torch.float32)), 0, 2 * 9 + 4 * 9),
        (lambda: torch.zeros_like(meta(9)), 0, 2 * 9),
        (lambda: F.embedding(meta(5, dtype=torch.long), meta(1000, 8)), 0, 8 * 5 + 2 * 2 * 40),
        (lambda: F.conv2d(meta(1, 4, 8, 8), meta(6, 4, 3, 3)), 2 * 36 * 6 * 36, 2 * (256 + 216 + 216)),
        (lambda: F.scaled_dot_product_attention(*meta(3, 1, 2, 10, 8), is_causal=True), 4 * 2 * 55 * 8, 2 * 640 + 80),
    ],
)
def test_counts_the_minimum_flops_and_bytes(call, flops, moved, mode):
    with mode():
        total = megawatt.profile(call).total
    assert (total.flops, total.bytes) == (flops, moved)


def test_a_training_step_has_the_flops_of_the_formula_and_each_module_its_backward():
    model, ids = models.llama(models.LLAMA_1B, "meta", torch.bfloat16), meta(4, 4096, dtype=torch.long)
    report = megawatt.profile(lambda: model(ids, labels=ids, use_cache=False).loss.backward())
    assert report.notes[0].endswith("reads a meta tensor, and was given True.")
    assert report.total.flops == pytest.approx(step_flops(model, {"input_ids": ids}), rel=0.002)
    modules = {entry.name: entry for entry in report.modules}
    assert modules["LlamaForCausalLM.model.layers.3.mlp.down_proj"].flops == 3 * 2 * 16384 * 8192 * 2048
    assert modules["LlamaForCausalLM.model.layers.3.mlp"].bound == "compute-bound"
    assert modules["LlamaForCausalLM.model.norm"].bound == "memory-bound"
    assert sum(op.ms for op in report.ops) == pytest.approx(report.total.ms)
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


@pytest.mark.usefixtures("triton_forced")
def test_the_experts_count_only_the_pairs_that_are_routed_to_them():
    x, w1, w2 = (randn(*shape).requires_grad_() for shape in ((5, 16), (3, 48, 16), (3, 16, 24)))
    indices = torch.tensor([[0, 1], [1, 3], [2, 0], [3, 3], [0, 2]], device=DEVICE)
    report = megawatt.profile(lambda: ops.moe(x, indices, x.detach()[:, :2], w1, w2).sum().backward())
    flops = {op.name: op.flops for op in report.ops}
    assert (flops["megawatt.moe"], flops["megawatt.moe_backward"]) == (2 * 7 * 3 * 16 * 24, 4 * 7 * 3 * 16 * 24)


def bytes_by_op(call):
    return {op.name: op.bytes for op in megawatt.profile(call).ops}


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("compiles", [False, True])
def test_the_experts_count_only_the_weights_of_those_that_got_a_token(compiles):
    # The batch is as large as the number of experts, and is read whole all the same.
    x, w1, w2, bias = (randn(*shape, grad=True) for shape in ((4, 1, 16), (4, 48, 16), (4, 16, 24), (4, 48)))
    scores, moe = randn(4, 1, 1), torch.compile(ops.moe, backend="aot_eager") if compiles else ops.moe

    def moved(*experts):
        indices = torch.tensor(experts, device=DEVICE).view(4, 1, 1)
        found = bytes_by_op(lambda: moe(x, indices, scores, w1, w2, b_gate_up=bias).sum().backward())
        return found["megawatt.moe"], found["megawatt.moe_backward"]

    moved(0, 0, 0, 0)  # compiles
    weights = w1[0].nbytes + w2[0].nbytes
    saved = [every - one for every, one in zip(moved(0, 1, 2, 3), moved(2, 2, 2, 4), strict=True)]
    assert saved == [3 * (weights + bias[0].nbytes), 3 * weights]


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("megawatt.grouped_matmul", ops.grouped_matmul),
        ("_grouped_mm", lambda a, b, ends: F.grouped_mm(a, b, offs=ends)),
        ("_grouped_mm", lambda a, b, ends: F.grouped_mm(b.mT, a.T, offs=ends)),
    ],
)
def test_a_grouped_matmul_counts_only_the_weights_of_groups_with_rows(name, call):
    a, b = randn(32, 16, dtype=torch.bfloat16), randn(4, 16, 24, dtype=torch.bfloat16)
    every, two = torch.tensor([[8, 16, 24, 32], [0, 8, 8, 32]], dtype=torch.int32, device=DEVICE)
    assert bytes_by_op(lambda: call(a, b, every))[name] - bytes_by_op(lambda: call(a, b, two))[name] == 2 * b[0].nbytes


@pytest.mark.parametrize(("rows", "groups_read"), [(8, 8), (512, 128)])
def test_on_meta_tensors_a_grouped_matmul_reads_as_many_groups_as_its_rows_can(rows, groups_read):
    total = megawatt.profile(F.grouped_mm, meta(rows, 16), meta(128, 16, 24), offs=meta(128, dtype=torch.int32)).total
    assert total.bytes == 2 * (rows * (16 + 24) + groups_read * 16 * 24) + 4 * 128


def test_a_checkpoint_counts_its_second_forward():
    layer, x = nn.Sequential(nn.Linear(32, 32, False, "meta"), nn.Tanh()), meta(8, 32, dtype=torch.float32, grad=True)
    report = megawatt.profile(lambda: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).sum().backward())
    assert next(entry.flops for entry in report.modules if entry.name == "Sequential.0") == 4 * 2 * 8 * 32 * 32


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("compiles", [False, True])
def test_megawatt_kernels_are_counted(compiles):
    q, weight = randn(1, 2, 16, 16, grad=True), randn(24, 16, grad=True)

    def forward():
        return ops.linear(ops.attention(q, q, q, causal=True, window=4), weight)

    run = torch.compile(forward, backend="aot_eager") if compiles else forward
    found = {op.name: op.flops for op in megawatt.profile(lambda: run().sum().backward()).ops}
    pairs, gemm = 2 * (1 + 2 + 3 + 13 * 4), 2 * 32 * 16 * 24
    expected = {
        "attention": 64 * pairs,
        "attention_backward": 160 * pairs,
        "linear": gemm,
        "linear_backward": 2 * gemm,
    }
    assert {name: found[f"megawatt.{name}"] for name in expected} == expected


def test_an_estimate_says_so_and_uses_the_chosen_gpu(monkeypatch):
    a = meta(8192, 8192)
    report = megawatt.profile(torch.mm, a, mat2=a)
    assert "An estimate" in str(report)
    assert "H100" in str(report)
    assert (report.is_estimate, report.joules, report.findings, report.total.bound) == (True, None, [], "compute-bound")
    assert report.total.ms == pytest.approx(2 * 8192**3 / 989e9)
    monkeypatch.setenv("MEGAWATT_CARD", "a100")
    assert megawatt.profile(torch.mm, a, a).total.ms == pytest.approx(2 * 8192**3 / 312e9)
    assert megawatt.profile(torch.neg, meta(8)).total.bound == "launch-bound"


def test_any_tensor_and_no_work_at_all():
    sparse, nested = (
        torch.eye(4).to_sparse(),
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    )
    assert megawatt.profile(
        lambda: (sparse @ torch.ones(4, 4), nested * 2, torch.ones(0, 3).sum(), torch.tensor(2).item())
    ).ops
    assert "No findings" in str(megawatt.profile(lambda: None))


def test_errors_name_their_cause_and_leave_nothing_behind(monkeypatch):
    with pytest.raises(TypeError, match="fn must be callable"):
        megawatt.profile(3)
    with pytest.raises(ZeroDivisionError):
        megawatt.profile(lambda: torch.ones(2, device=DEVICE).sum().item() / 0)
    with pytest.raises(RuntimeError, match="already running"):
        megawatt.profile(megawatt.profile, lambda: torch.ones(2, device=DEVICE))
    with pytest.raises(ValueError, match="meta tensor"):
        megawatt.profile(lambda: meta(1, dtype=torch.long).item())
    assert not torch._C._len_torch_dispatch_stack()
    monkeypatch.setenv("MEGAWATT_CARD", "Voodoo")
    with pytest.raises(ValueError, match="must be one of H100"):
        megawatt.profile(lambda: None)
