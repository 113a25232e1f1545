"""What is left between the GEMMs and attention in diffusion Transformers, and that they keep their mathematics."""

import copy

import pytest
import torch
from denoisers import assert_agree, ready, twins
from dits import DITS, TEXT, WIDTH
from support import DEVICE
from tiny import assert_near

import megawatt
from megawatt.graph.rules import output_gemms
from megawatt.ops.matmul.options import OutputExtras
from megawatt.patch import fused
from megawatt.runtime.ir import VIEWS

# The PyTorch functions that still pass over a block's tokens.
BEFORE_THE_SINGLE_BLOCKS = {"cat"}
LEFT = dict.fromkeys(("flux", "hunyuan video"), BEFORE_THE_SINGLE_BLOCKS)
LEFT["sana"] = {"conv2d", "div", "float", "matmul", "mul", "pad", "relu", "silu", "to"}  # linear attention, and a CNN


def every_model(quick):
    return pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in quick)) for x in DITS])


@pytest.fixture
def programs(monkeypatch):
    made, fuse = [], fused.fused

    def spy(program, options):
        result = fuse(program, options)
        made.extend([] if options.has_dynamic_sizes else result[:1])
        return result

    monkeypatch.setattr(fused, "fused", spy)
    return made


def left_in(programs):
    ours = {"", "adapter", "fused_mlp", "item", "joined_heads", "linear", "modulated_norm", "sdpa", *VIEWS}
    return {
        node.kind
        for program in programs
        for node in program.nodes
        if any(patch.pattern == "block" for patch in node.scope)
        and node.kind not in ours
        and node.is_tensor
        and node.shape.numel() >= 2 * TEXT * WIDTH
        and node.shape[1:].numel() != 6 * WIDTH  # one sample's modulation
    }


def output_of(model, inputs):
    out = model(**inputs)[0]
    return torch.stack(out) if isinstance(out, list) else out


def in_dtype(name, dtype):
    """Returns the model as `from_pretrained` loads it, which keeps some of Wan's weights in fp32."""
    model = ready(DITS[name][0])
    for path, parameter in model.named_parameters():
        if not set(path.split(".")) & set(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.to(dtype)
    return model


def gradients_of(model, inputs):
    model.zero_grad()
    output_of(model, inputs).float().square().sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@every_model(quick=["flux", "wan"] if DEVICE == "cuda" else DITS)
@pytest.mark.usefixtures("reference_ops")
def test_nothing_else_is_left_in_a_block(name, programs):
    stock, inputs = in_dtype(name, torch.bfloat16), DITS[name][1](torch.bfloat16)
    with torch.no_grad():
        found, expected = output_of(megawatt.optimize(copy.deepcopy(stock)), inputs), output_of(stock, inputs)
    assert any(node.kind == "joined_heads" or name == "pixart" for program in programs for node in program.nodes)
    assert left_in(programs) == LEFT.get(name, set())
    assert_near(found, expected, 2e-2)


@every_model(quick=["flux", "wan"] if DEVICE == "cuda" else DITS)
@pytest.mark.usefixtures("reference_ops")
def test_the_rules_keep_results_and_every_gradient(name):
    (stock, ours), inputs = twins(DITS[name][0]), DITS[name][1](torch.float32)
    assert_agree(output_of(ours, inputs), output_of(stock, inputs))
    found, expected = gradients_of(ours, inputs), gradients_of(stock, inputs)
    assert found.keys() == expected.keys()
    scale, tolerance = max(x.norm() for x in expected.values()), 1e-4 if DEVICE == "cpu" else 1e-2
    for key, grad in expected.items():  # a key's bias has a gradient of zero, but for rounding
        assert (found[key] - grad).norm() <= tolerance * (grad.norm() + 1e-3 * scale), key


@pytest.mark.parametrize(("name", "gated"), [("flux", 6), ("flux2", 6), ("wan", 4), ("sd3.5", 7), ("wan by token", 0)])
@pytest.mark.usefixtures("reference_ops")
def test_a_large_result_is_gated_in_its_gemm(name, gated, programs, monkeypatch):
    monkeypatch.setattr(output_gemms, "MIN_ELEMENTS", 0)
    (stock, ours), inputs = twins(DITS[name][0]), DITS[name][1](torch.float32)
    with torch.no_grad():
        assert_agree(output_of(ours, inputs), output_of(stock, inputs))
    arguments = (x for node in programs[0].nodes for x in (*node.args, *node.kwargs.values()))
    assert sum(isinstance(x, OutputExtras) and x.gate is not None for x in arguments) == gated


@every_model(quick=[] if DEVICE == "cuda" else ["wan by token", "qwen edit", "cogvideox"])
def test_runs_and_trains_on_our_kernels(name):
    (stock, ours), inputs = twins(DITS[name][0]), DITS[name][1](torch.float32)
    gemms_and_attention = {"linear", "qkv", "mlp", "gated_mlp", "attention"}
    with megawatt.use_backend("triton"), megawatt.use_backend("reference", ops=gemms_and_attention):
        with torch.no_grad():
            for _ in range(4 if name == "cogvideox" else 1):  # its norms then write their slices from a launch plan
                assert_agree(output_of(ours, inputs), output_of(stock, inputs))
        grads = [torch.cat([x.flatten() for x in gradients_of(model, inputs).values()]) for model in (ours, stock)]
    assert_agree(*grads, 3)
    backends = megawatt.explain(ours).backends
    assert {each for op in backends.keys() - gemms_and_attention for each in backends[op]} == {"triton"}
