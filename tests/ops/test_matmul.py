"""What the specs of the GEMMs and the MLPs do not cover: edge cases, saved tensors, dropout, adapters and FP8."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_accurate, assert_values, needs_fp8, randn, saved_bytes, tensor, zeros

import megawatt
from megawatt import ops
from megawatt.harness.check import run_forward_backward
from megawatt.ops.matmul import vendor
from megawatt.ops.matmul.kernel import tiled
from megawatt.ops.matmul.lora.kernel import streaming, thin
from megawatt.ops.matmul.lora.op import adapted_linears
from megawatt.ops.matmul.lora.reference import AdaptedLayer, Adapters
from megawatt.ops.matmul.op import output_projection
from megawatt.ops.matmul.options import OutputExtras
from megawatt.ops.mlp.op import feed_forward
from megawatt.ops.seed import draw_seed
from megawatt.runtime.device import is_hopper
from megawatt.runtime.launch import launch
from megawatt.runtime.launch_modes import will_be_replayed
from megawatt.runtime.offline import dry_running_on
from megawatt.runtime.targets import TARGETS

BF16 = torch.bfloat16


def layers(dtype=BF16, **shapes):
    return {name: (randn(*shape) * shape[-1] ** -0.5).to(dtype).requires_grad_() for name, shape in shapes.items()}


def on_reference(function, inputs):
    with megawatt.use_backend("reference"):
        return run_forward_backward(function, inputs)


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape)
        assert (found[name] - value).float().norm() <= tolerance * value.float().norm(), name


@pytest.mark.usefixtures("poisoned")
def test_a_gemm_with_no_k_is_the_bias(backend):
    x, weight, bias = zeros(2, 0, dtype=BF16, grad=True), zeros(3, 0, dtype=BF16, grad=True), tensor([1, 2, 3], BF16)
    y = ops.linear(x, weight, bias)
    assert_values(y, [1, 2, 3])
    y.sum().backward()
    assert (x.grad.shape, weight.grad.shape) == (x.shape, weight.shape)


@pytest.mark.parametrize("activation", ["silu", "mish", "gelu", "gelu_tanh", "relu"])
def test_no_activation_overflows(backend, activation):
    x = tensor([[-1e4, -100, 100, 1e4]], torch.float16, grad=True)
    y = ops.linear(x, torch.eye(4, device=DEVICE).half(), activation=activation)
    assert_values(y, [0, 0, 100, 1e4])
    assert_values(torch.autograd.grad(y.sum(), x)[0], [0, 0, 1, 1])


def test_the_exact_gelu_is_not_its_tanh_form(backend):
    assert_values(ops.linear(*(tensor([[x]], torch.float16) for x in (-3, 1)), activation="gelu"), -0.004050, 4e-6)


def test_memory_outside_a_view_does_not_reach_the_result(backend):
    a, b = zeros(48, 48, dtype=BF16) + torch.nan, zeros(48, 48, dtype=BF16) + torch.nan
    a[:21, :13], b[:13, :11] = 1, 2
    assert_values(ops.matmul(a[:21, :13], b[:13, :11]), 26)
    assert_values(ops.matmul(b[:13, :11].t(), a[:21, :13].t()), 26)


def test_a_residual_of_another_dtype_promotes_the_sum(backend):
    inputs = layers(x=(5, 16), weight=(8, 16)) | {"residual": randn(5, 8, grad=True)}
    assert_near(run_forward_backward(ops.linear, inputs), on_reference(ops.linear, inputs), 0.01)


def test_a_transposed_weight_gets_its_gradient_in_its_own_layout(backend):
    x, weight = randn(9, 16, dtype=BF16), randn(16, 24, dtype=BF16, grad=True)
    assert torch.autograd.grad(ops.linear(x, weight.t()).sum(), weight)[0].is_contiguous()


def test_an_unused_projection_has_no_gradient(backend):
    inputs = layers(x=(9, 16), wq=(8, 16), wk=(8, 16), wv=(8, 16))
    ops.qkv(**inputs)[1].sum().backward()
    assert [name for name, value in inputs.items() if value.grad is not None] == ["x", "wk"]


@pytest.mark.parametrize(
    ("op", "shapes", "per_token"),
    [
        (ops.gated_mlp, {"w_gate": (64, 16), "w_up": (64, 16), "w_down": (16, 64)}, 16 + 2 * 64),
        (ops.mlp, {"w1": (64, 512), "b1": (64,), "w2": (16, 64), "b2": (16,)}, 512 + 64),
        (ops.mlp, {"w1": (64, 16), "b1": (64,), "w2": (16, 64), "b2": (16,)}, 16),
    ],
    ids=["gated", "wide", "narrow"],
)
def test_an_mlp_keeps_only_its_input_and_its_preactivations(backend, op, shapes, per_token):
    weights = layers(**shapes)
    x = randn(10, next(iter(shapes.values()))[1], dtype=BF16, grad=True)
    assert saved_bytes(lambda: op(x, **weights), weights.values()) == 10 * 2 * per_token


def test_the_backward_of_an_mlp_drops_what_its_forward_did(backend):
    x, eye = (zeros(70, 144, dtype=BF16) + 1).requires_grad_(), torch.eye(144, device=DEVICE, dtype=BF16)
    last = eye.clone().requires_grad_()
    y = feed_forward(x, (eye, None), None, (last, None), "relu", dropout=0.5)
    dx, dlast = torch.autograd.grad(y.sum(), (x, last))
    assert set(y.unique().tolist()) == {0, 2}
    assert 0.47 < (y == 0).float().mean() < 0.53
    assert_values(dx, y.detach())
    assert_values(dlast, y.detach().float().sum(0))


def adapter_inputs(outs, rank, dtype=BF16, adapter_dtype=torch.float32, tokens=(2, 9), width=40):
    inputs = layers(dtype, x=(*tokens, width))
    for at, out in enumerate(outs):
        inputs |= layers(dtype, **{f"weight{at}": (out, width), f"bias{at}": (out,)})
        inputs |= layers(adapter_dtype, **{f"down{at}": (rank, width), f"up{at}": (out, rank)})
    return inputs


def grouped(parameters):
    values = list(parameters.values())
    return [AdaptedLayer(*values[at : at + 4]) for at in range(0, len(values), 4)]


def adapted(x, residual=None, **parameters):
    return tuple(adapted_linears(x, grouped(parameters), Adapters(2.0), residual))


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("outs", "rank", "dtype", "adapter_dtype", "autocast"),
    [
        ((24,), 4, BF16, torch.float32, False),
        ((150, 24, 8), 16, BF16, torch.float32, True),
        ((24, 24), 40, BF16, BF16, False),
        ((24, 17), 1, torch.float16, torch.float32, False),
    ],
    ids=str,
)
def test_adapters_that_share_an_input(backend, outs, rank, dtype, adapter_dtype, autocast):
    inputs = adapter_inputs(outs, rank, dtype, adapter_dtype)
    inputs |= layers(dtype, residual=(2, 9, 24)) if len(outs) == 1 else {}
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        found, expected = run_forward_backward(adapted, inputs), on_reference(adapted, inputs)
    assert_near(found, expected, 0.015)
    if adapter_dtype == torch.float32 and not autocast:  # they keep their own precision
        assert_near(*({name: results[name] for name in ("ddown0", "dup0")} for results in (found, expected)), 3e-5)


@pytest.mark.usefixtures("triton_forced", "poisoned")
@pytest.mark.parametrize("frozen", ["", "x weight0 bias0 weight1 bias1", "down0 up1", "down0 up0 down1 up1"])
def test_each_adapter_has_its_own_dropout_which_its_backward_replays(frozen):
    tokens, width, adapters = 520 if not frozen else 70, 16, Adapters(2.0, 0.25, draw_seed(zeros(1)), first_mask=3)
    eye = torch.eye(width, device=DEVICE)
    probes = [AdaptedLayer(zeros(width, width), None, eye, eye)] * 2
    masks = [y / 2 for y in adapted_linears(zeros(tokens, width) + 1, probes, adapters)]
    assert all(0.2 < (mask == 0).float().mean() < 0.3 for mask in masks)
    assert 0.3 < (masks[0] != masks[1]).float().mean() < 0.45
    assert_values(masks[0].unique(), [0, 4 / 3])

    def by_hand(x, **parameters):
        pairs = zip(grouped(parameters), masks, strict=True)
        return tuple(F.linear(x, w, b) + 2 * (x * mask) @ down.t() @ up.t() for (w, b, down, up), mask in pairs)

    inputs = adapter_inputs((24, 8), 4, torch.float32, tokens=(tokens,), width=width)
    inputs = {name: x.detach() if name in frozen.split() else x for name, x in inputs.items()}
    found = run_forward_backward(lambda x, **rest: tuple(adapted_linears(x, grouped(rest), adapters)), inputs)
    assert_near(found, run_forward_backward(by_hand, inputs), 1e-5)


@pytest.mark.usefixtures("triton_forced", "poisoned")
@pytest.mark.parametrize(("adapter_dtype", "rank", "width"), [(torch.float32, 16, 2200), (BF16, 40, 136)], ids=str)
@torch.no_grad()
def test_in_a_graph_adapters_of_few_rows_split_their_input(adapter_dtype, rank, width, monkeypatch):
    inputs = adapter_inputs((150, 24), rank, adapter_dtype=adapter_dtype, tokens=(35,), width=width)
    x, adapters, launched = inputs.pop("x"), Adapters(2.0, 0.25, draw_seed(zeros(1))), []
    expected = adapted_linears(x, grouped(inputs), adapters)
    monkeypatch.setattr(thin, "launch", lambda *args, **kwargs: (launched.append(args[0]), launch(*args, **kwargs)))
    with will_be_replayed.set_to(True):
        found = adapted_linears(x, grouped(inputs), adapters)
    assert launched == [thin.lora_project_kernel, thin.lora_sum_projections_kernel]
    assert_near(dict(enumerate(found)), dict(enumerate(expected)), 1e-3)


@pytest.mark.usefixtures("triton_forced", "poisoned")
@pytest.mark.parametrize(
    ("outs", "rank", "rows", "dtypes", "tiles"),
    [
        ((70, 24, 8), 16, 35, (BF16, torch.float32), streaming.AdapterTiles(32, 1)),
        ((24,), 4, 3, (torch.float16, torch.float16), streaming.AdapterTiles(128, 1)),
        ((70,), 20, 17, (BF16, torch.float32), streaming.AdapterTiles(64, 2)),
    ],
    ids=str,
)
@torch.no_grad()
def test_in_a_graph_a_step_s_adapted_layers_are_one_kernel(outs, rank, rows, dtypes, tiles, monkeypatch):
    if DEVICE != "cpu" and not is_hopper(randn(1)):
        pytest.skip("the kernel is for Hopper")
    inputs = adapter_inputs(outs, rank, *dtypes, tokens=(rows, 1), width=528)
    x, adapters = inputs.pop("x"), Adapters(2.0, 0.25, draw_seed(zeros(1)), first_mask=3)
    residual = randn(rows, 1, outs[0], dtype=x.dtype) if len(outs) == 1 else None
    expected = adapted_linears(x, grouped(inputs), adapters, residual)
    monkeypatch.setattr(streaming, "fastest_tiles", lambda *_: tiles)
    monkeypatch.setattr(thin, "launch", None)
    with will_be_replayed.set_to(True):
        found = adapted_linears(x, grouped(inputs), adapters, residual)
    assert_near(dict(enumerate(found)), dict(enumerate(expected)), 4e-3)


def in_fp8(x, w1, b1, w2, w_up=None):
    return feed_forward(x, (w1, b1), None if w_up is None else (w_up, None), (w2, None), "silu", precision="fp8")


FP8_CALLS = {
    "linear": (ops.linear, {"x": (3, 50, 200), "weight": (140, 200), "bias": (140,)}, {"precision": "fp8"}),
    "activated": (ops.linear, {"x": (9, 1152), "weight": (9, 1152)}, {"precision": "fp8", "activation": "gelu"}),
    "mlp": (in_fp8, {"x": (140, 40), "w1": (150, 40), "b1": (150,), "w2": (40, 150)}, {}),
    "gated": (in_fp8, {"x": (140, 40), "w1": (150, 40), "b1": (150,), "w2": (40, 150), "w_up": (150, 40)}, {}),
}


@needs_fp8
@pytest.mark.parametrize("name", FP8_CALLS)
@pytest.mark.usefixtures("poisoned")
def test_all_three_gemms_round_to_fp8_as_the_reference_does(backend, name):
    function, shapes, options = FP8_CALLS[name]
    inputs = layers(torch.float32 if DEVICE == "cpu" else torch.float16, **shapes) | options
    # FP8 itself is 3.5% off in each GEMM. In 16 bits, other roundings between layers flip some of FP8's.
    assert_near(
        run_forward_backward(function, inputs), on_reference(function, inputs), 2e-3 if DEVICE == "cpu" else 0.015
    )


@pytest.mark.parametrize("precision", [None, pytest.param("fp8", marks=needs_fp8)])
@pytest.mark.parametrize(("samples", "gate_dtype"), [(3, torch.float32), (1, torch.float16)])
@pytest.mark.usefixtures("poisoned")
@torch.no_grad()
def test_an_output_gemm_takes_a_gate_and_a_second_input(backend, precision, samples, gate_dtype):
    shapes = {"x": (3, 50, 40), "w1": (128, 40), "w2": (75, 168), "b2": (75,), "other": (3, 50, 40)}
    x, w1, w2, b2, other = layers(torch.float16, **shapes).values()
    (w_other, w2), residual = w2.split([40, 128], 1), randn(3, 50, 75, dtype=torch.float16)
    extras = OutputExtras(randn(samples, 6, 75, dtype=gate_dtype)[:, 2:3], other, w_other)
    hidden = F.silu(F.linear(x.float(), w1.float()))
    z = F.linear(hidden, w2.float(), b2.float()) + F.linear(other.float(), w_other.float())
    for found in (
        feed_forward(x, (w1, None), None, (w2, b2), "silu", 0.0, residual, precision, extras),
        output_projection(hidden.half(), w2, b2, residual, precision, extras),
    ):
        assert found.dtype == torch.float16
        assert (found.float() - residual - extras.gate * z).norm() < (0.05 if precision else 2e-3) * (
            extras.gate * z
        ).norm()


@needs_fp8
def test_fp8_takes_zeros_and_rows_of_any_size(backend):
    x, weight = randn(16, 128, dtype=BF16), randn(32, 128, dtype=BF16, grad=True)
    x *= tensor([0, *(10.0**power for power in range(-7, 8))], BF16)[:, None]
    y, exact = ops.linear(x.requires_grad_(), weight, precision="fp8"), F.linear(x.float(), weight.float())
    assert ((y - exact).norm(dim=1) <= 0.07 * exact.norm(dim=1)).all()
    grads = torch.autograd.grad(ops.linear(x * 0, weight, precision="fp8"), (x, weight), torch.zeros_like(y))
    assert all((grad == 0).all() for grad in grads)


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_a_gpu_without_fp8_says_so(arch):
    with dry_running_on(TARGETS[arch]):
        with pytest.raises(megawatt.Unsupported, match=f"sm_89 or later, and this is {arch}"):
            ops.linear(zeros(2, 16), zeros(2, 16), precision="fp8")
        with pytest.raises(megawatt.Unsupported, match="FP8"):
            megawatt.optimize(torch.nn.LayerNorm(4), precision="fp8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.linear(x, x, precision="int4"), "precision must be None or 'fp8'"),
        (lambda x: ops.linear(x, x, activation="tanh"), "activation must be one of"),
        (lambda x: ops.matmul(x.expand(2, 4, 4), x.expand(3, 4, 4)), "b must have shape"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(zeros(4, 4))


@pytest.mark.usefixtures("triton_forced", "poisoned")
@pytest.mark.parametrize("name", ["qkv", "mlp", "gated_mlp", "linear_cross_entropy"])
def test_the_epilogues_after_pytorchs_gemms(name, monkeypatch):
    """Runs the vendor engine, which a CPU cannot otherwise reach."""
    monkeypatch.setattr(tiled, "run", vendor.run)
    inputs = {
        "qkv": layers(x=(9, 16), wq=(8, 16), wk=(5, 16), wv=(8, 16), bk=(5,)),
        "mlp": layers(x=(9, 300), w1=(20, 300), b1=(20,), w2=(7, 20), b2=(7,)),
        "gated_mlp": layers(x=(9, 16), w_gate=(20, 16), w_up=(20, 16), w_down=(7, 20)),
        "linear_cross_entropy": layers(x=(300, 16), weight=(37, 16), bias=(37,)) | {"target": zeros(300).long()},
    }
    assert_accurate(name, inputs[name])
