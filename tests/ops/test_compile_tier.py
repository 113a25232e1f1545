"""Every kernel builds for GPUs that are not here, fits their shared memory, and has the intended instructions."""

import contextlib
import dataclasses
import itertools
import os
import re

import pytest
import torch
from builds import build, forward_backward, run_adapters
from dit_cases import JOINED, JOINED_CASES, MODULATED, MODULATED_CASES, joined_case, modulated_case
from rope_cases import CASES, heads_case
from source_tree import launched_kernels
from support import SPECS, every_op
from triton.runtime.jit import JITFunction

import megawatt
import megawatt.lab
from megawatt import cli
from megawatt.engines.denoise.update import update
from megawatt.harness.check import differentiable_inputs, outputs_of
from megawatt.ops.attention.block_mask.cases import SparseCase, random_blocks
from megawatt.ops.conv.conv2d import add_bias_residual, channels_last, conv_by_im2col, upsample_2x
from megawatt.ops.conv.frames import FrameTerms
from megawatt.ops.conv.kernel.frames import frames_forward
from megawatt.ops.conv.options import FrameOptions, Padding
from megawatt.ops.conv.sm90.chain import run_chain
from megawatt.ops.conv.sm90.chain_plan import ChainLayer, ConvChain
from megawatt.ops.logprobs.divergence import token_divergence
from megawatt.ops.logprobs.op import token_statistics
from megawatt.ops.logprobs.options import DivergenceOptions, LogprobOptions
from megawatt.ops.matmul.casts import cast_at_once
from megawatt.ops.matmul.formats.op import dequantize, packed_linear, quantize_input
from megawatt.ops.matmul.formats.weight import InputQuantization, QuantizedWeight, WeightFormat
from megawatt.ops.matmul.kernel import tiled
from megawatt.ops.rope.op import rotate_heads
from megawatt.ops.spec import Case, fixed, normal
from megawatt.runtime.cuda import CudaKernel
from megawatt.runtime.offline import compiling_for, dry_running_on
from megawatt.runtime.targets import TARGETS

pytestmark = pytest.mark.compile
MMA_INSTRUCTION = {"sm_90": "HGMMA", "sm_100": "UTCHMMA", "gfx942": "v_mfma"}


FP8_LINEAR = Case("", x=normal(4096, 1024), weight=normal(1024, 1024), precision="fp8")


# Each of these launches a kernel of another op with some of its parts left out.
SIMPLER = ("rms_norm", "add_rms_norm", "layer_norm", "swiglu", "geglu", "qkv", "matmul", "grouped_matmul", "ssd")
SIMPLER += ("token_logprobs",)  # whose own kernels are built for other targets by two tests below


@pytest.mark.parametrize(
    ("name", "arch"), [(name, arch) for name in SPECS for arch in TARGETS if arch == "sm_90" or name not in SIMPLER]
)
def test_builds_for_each_target(name, arch):
    spec = SPECS[name]
    builds = build(spec, spec.benchmarks[0], arch)
    if "attention" in spec.name:
        kernels = [b for b in builds if re.match("attention_(forward|backward)", b.name)]
        assert len(kernels) == 3
        assert all(MMA_INSTRUCTION.get(arch, "HMMA") in b.assembly for b in kernels)
    elif name == "conv_group_norm":  # whose tile has too few rows for the wide instructions of sm_90 and sm_100
        assert ("v_mfma" if arch == "gfx942" else "HMMA") in builds[0].assembly
    elif name in ("moe", "grouped_matmul"):
        gemms = [b for b in builds if b.name.endswith("grouped_gemm_kernel")]
        assert len(gemms) == (6 if name == "moe" else 3)
        assert all(MMA_INSTRUCTION.get(arch, "HMMA") in b.assembly for b in gemms)
    elif name in ("gated_delta_rule", "ssd"):
        with_dots = [b for b in builds if not re.search("gates?_|join", b.name)]
        assert len(with_dots) >= 6
        assert all(re.search("HG?MMA|v_mfma", b.assembly) for b in with_dots)
    elif spec.notes:  # the ops that are built on GEMMs
        gemms = {b.code: b for b in builds if b.name in ("gemm_kernel", "narrow_mlp_forward_kernel")}  # each once
        assert gemms
        assert all(MMA_INSTRUCTION.get(arch, "HMMA") in b.assembly for b in gemms.values())
    elif arch == "sm_90" and name not in ("group_norm", "causal_conv1d"):  # which have tests of their own
        assert all(b.spilled_bytes == 0 and re.search(r"LDG\S*\.128", b.assembly) for b in builds)


@pytest.mark.parametrize(
    "case", [*SPECS["group_norm"].benchmarks[:4], SPECS["group_norm"].large_samples[3]], ids=lambda case: case.name
)
def test_group_norm_moves_whole_vectors_in_both_layouts(case):
    passes = [
        b
        for b in build(SPECS["group_norm"], case, "sm_90")
        if re.fullmatch("group_norm_(moments|apply|two_pass|one_pass|backward)_kernel", b.name)
    ]
    assert len(passes) >= 3
    assert all(b.spilled_bytes == 0 and re.search(r"LDG\S*\.(64|128)", b.assembly) for b in passes)


@pytest.mark.parametrize("classes", [50_257, 32_008])
def test_the_loss_moves_whole_vectors_at_any_vocabulary(classes):
    case = Case("", logits=normal(9, classes), target=fixed([0] * 9, torch.int64))
    forward, backward = build(SPECS["cross_entropy"], case, "sm_90")
    for each in (forward, backward):
        assert each.spilled_bytes == 0
        assert len(re.findall(r"LDG\S*\.U16", each.assembly)) <= 2  # the label's logit, and the edges
    assert re.search(r"STG\.E\.EF\.128", backward.assembly)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_narrow_norm_has_read_everything_before_its_first_store(name):
    assembly = build(SPECS[name], SPECS[name].benchmarks[1], "sm_90")[0].assembly
    assert assembly.rindex("LDG") < assembly.index("STG")


def assert_waits_before_touching_memory(builds):
    with_pdl = [b for b in builds if hasattr(b.kernel, "metadata") and b.kernel.metadata.launch_pdl]
    assert with_pdl
    for each in with_pdl:
        assert re.search(r"ACQBULK|LDG|STG|UTMA(LDG|STG)|ATOMG", each.assembly)[0] == "ACQBULK", each.name


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
@pytest.mark.smoke
def test_a_kernel_launched_with_pdl_touches_no_memory_until_it_has_waited(name):
    spec = SPECS[name]
    assert_waits_before_touching_memory([b for case in spec.benchmarks[:4] for b in build(spec, case, "sm_90")])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.smoke
def test_the_hopper_conv1d_prefetches_before_it_waits_for_the_previous_kernel(dtype):
    conv1d = build(SPECS["conv_group_norm"], SPECS["conv_group_norm"].benchmarks[0], "sm_90", dtype, "sm90")[0]
    assert conv1d.spilled_bytes == 0
    assert conv1d.assembly.index("CCTL.E.PF2") < conv1d.assembly.index("ACQBULK") < conv1d.assembly.index("LDG")


@pytest.mark.parametrize(
    ("name", "width", "dtype", "options"),
    [
        ("attention", 128, torch.bfloat16, {}),
        ("attention_varlen", 40, torch.float16, {"cu_seqlens_q": fixed([0, 4096]), "return_lse": True}),
        ("attention", 72, torch.bfloat16, {}),
        ("attention", 256, torch.bfloat16, {"softcap": 30.0, "sinks": normal(32), "dropout": 0.1}),
    ],
    ids=["128", "40", "72", "256"],
)
@pytest.mark.smoke
def test_the_hopper_attention_uses_tma_and_keeps_its_wgmmas_asynchronous(name, width, dtype, options):
    shape = (1, 32, 4096) if name == "attention" else (4096, 32)
    case = Case("", **dict.fromkeys("qkv", normal(*shape, width)), causal=True, **options)
    builds = {b.name: b.assembly for b in build(SPECS[name], case, "sm_90", dtype, "sm90")}
    assert ("UTMAREDG" in builds["attention_backward_sm90_kernel"]) == (width < 256)
    for assembly in (builds["attention_forward_sm90_kernel"], builds["attention_backward_sm90_kernel"]):
        assert all(instruction in assembly for instruction in ("UTMALDG", "UTMASTG", "USETMAXREG"))
        # Where ptxas gives up on overlapping them, it waits after each one.
        assert assembly.count("WARPGROUP.DEPBAR") < assembly.count("HGMMA") / 3


def small_heads(batch=(4, 32), keys=1024, **options):
    return Case("", q=normal(*batch, 1024, 64), k=normal(*batch, keys, 64), v=normal(*batch, keys, 64), **options)


SMALL_HEADS = {
    "dense": small_heads(),
    "packed": Case("", **dict.fromkeys("qkv", normal(4096, 32, 64)), cu_seqlens_q=fixed([0, 4096])),
    "few keys": small_heads((1, 8), 77),
    "blocks": SparseCase(small_heads(), random_blocks(0.5)),
    "mask": small_heads(mask=fixed([True] * 1024, torch.bool)),
    "bias": small_heads(bias=normal(1024, learned=False)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", SMALL_HEADS)
@pytest.mark.smoke
def test_the_hopper_backward_does_not_overwrite_the_keys_in_its_registers(dtype, name):
    inputs = SMALL_HEADS[name].inputs(dtype, "meta")
    with dry_running_on(TARGETS["sm_90"]), megawatt.use_backend("sm90"):
        out = SPECS["attention_varlen" if name == "packed" else "attention"].op(**inputs)
    with compiling_for("sm_90") as builds:
        out.backward(torch.empty_like(out))
    (backward,) = (b for b in builds if b.name == "attention_backward_sm90_kernel")
    operands = re.findall(r"HGMMA\S* R\d+, (R\d+), gdesc", backward.assembly)
    # In each of two warpgroups, four registers' worth of K, V, P and dS.
    assert [len(operands), len(set(operands[:16])), len(set(operands[16:]))] == [32, 16, 16]


@pytest.mark.parametrize("name", ["matmul", "qkv", "gated_mlp", "linear", "linear_cross_entropy"])
@pytest.mark.smoke
def test_the_hopper_gemm_multicasts_and_keeps_its_wgmmas_asynchronous(name):
    builds = [
        b
        for b in build(SPECS[name], SPECS[name].benchmarks[0], "sm_90", backend="sm90")
        if b.name == "gemm_sm90_kernel"
    ]
    assert builds
    for b in {b.code: b for b in builds}.values():
        assert all(instruction in b.assembly for instruction in ("UTMALDG.3D.MULTICAST", "USETMAXREG", "HGMMA"))
        assert (b.assembly.count("WARPGROUP.DEPBAR"), b.spilled_bytes <= 64) == (2, True)


@pytest.mark.parametrize(
    ("arch", "backend", "instruction"),
    [("sm_89", "triton", "QMMA"), ("sm_120", "triton", "QMMA"), ("sm_90", "sm90", "QGMMA")],
)
def test_fp8_runs_on_fp8_tensor_cores(arch, backend, instruction):
    gemms = [
        b
        for b in build(SPECS["linear"], FP8_LINEAR, arch, backend=backend)
        if re.fullmatch("gemm(_sm90)?_kernel", b.name)
    ]
    assert [instruction in b.assembly for b in gemms] == [True] * 3


def run_paged_decoding_step():
    q, pool, rotary = torch.empty(1, 1, 2, 256).half(), torch.empty(9, 256, 2, 256).half(), torch.empty(99, 32)
    table = torch.empty(1, 9).int()
    megawatt.compat.flash_attn_with_kvcache(
        q, pool, pool, q, q, rotary, rotary, table[:, 0], block_table=table, alibi_slopes=torch.empty(2)
    )


@pytest.mark.parametrize("arch", ["sm_89", "gfx942"])
def test_a_paged_decoding_step_builds(arch):
    with torch.device("meta"), compiling_for(arch) as builds:
        run_paged_decoding_step()
    assert [b.name for b in builds if b.shared_bytes <= TARGETS[arch].shared_bytes] == [
        "kv_cache_append_kernel",
        "attention_split_kv_kernel",
        "attention_combine_kernel",
    ]


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_gradient_of_alibi_slopes_builds(arch):
    with torch.device("meta"), compiling_for(arch) as builds:
        q, slopes = torch.empty(1, 512, 2, 64).half(), torch.empty(2, requires_grad=True)
        megawatt.compat.flash_attn_func(q, q, q, alibi_slopes=slopes).backward(torch.empty_like(q))
    assert [b.name for b in builds if b.shared_bytes <= TARGETS[arch].shared_bytes] == [
        "attention_forward_kernel",
        "attention_backward_dq_kernel",
    ]


@every_op
def test_every_option_builds(spec):
    for case in spec.samples:
        build(spec, case, "sm_80")


@every_op
def test_any_subset_of_inputs_may_be_frozen_in_a_real_launch(spec):
    """A gradient that is not needed is a None among the arguments. The interpreter takes another path in `launch`."""
    inputs = spec.samples[0].inputs(torch.bfloat16, "meta")
    leaves = list(differentiable_inputs(inputs).values())
    for wanted in itertools.product((False, True), repeat=len(leaves)):
        for leaf, needed in zip(leaves, wanted, strict=True):
            leaf.requires_grad_(needed).grad = None
        with dry_running_on(TARGETS["sm_90"]), megawatt.use_backend("triton"):
            roots = [output for output in outputs_of(spec.op(**inputs)) if output.requires_grad]
            torch.autograd.backward(roots, list(map(torch.empty_like, roots)))
        assert tuple(leaf.grad is not None for leaf in leaves) == wanted


@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize(("width", "dtype"), [(64, torch.float16), (256, torch.float16), (256, torch.float32)], ids=str)
def test_wide_heads_fit_shared_memory(arch, width, dtype):
    build(SPECS["attention"], Case("", **dict.fromkeys("qkv", normal(1, 2, 256, width)), causal=True), arch, dtype)


@pytest.mark.parametrize("name", ["add_rms_norm", "swiglu", "rope", "cross_entropy", "attention"])
def test_a_new_length_compiles_nothing_new(name):
    def case(length):
        rows, heads = normal(3, length, 128), normal(3, length, 4, 64).then(lambda x: x.transpose(1, 2))
        table = normal(1, length, 64, learned=False)
        labels = normal(3, length, learned=False).then(torch.Tensor.long)
        arguments = {
            "add_rms_norm": {"x": rows, "residual": rows, "weight": normal(128)},
            "swiglu": {"gate": rows, "up": rows},
            "rope": {"q": heads, "k": heads, "cos": table, "sin": table},
            "cross_entropy": {"logits": rows, "target": labels},
            "attention": {"q": heads, "k": heads, "v": heads, "causal": True},
        }
        return Case("", **arguments[name])

    first, *others = ({b.code for b in build(SPECS[name], case(length), "sm_90")} for length in range(100, 165))
    assert set().union(*others) == first


ROTATE_HEADS = dataclasses.replace(SPECS["rope"], op=rotate_heads)


@pytest.mark.parametrize(("arch", "trains_norms"), [("sm_80", True), ("sm_90", False)])
def test_the_norm_and_rope_is_one_vectorised_kernel_each_way_for_any_batch(arch, trains_norms):
    def builds_at(batch, length):
        case = heads_case("", (batch, length, 16, 8, 128), trains_norms=trains_norms, eps=1e-6)
        return build(ROTATE_HEADS, case, arch)

    builds = builds_at(1, 3001)
    assert [b.name for b in builds[:2]] == ["rope_kernel", "norm_rope_backward_kernel"]
    assert len(builds) == 2 + trains_norms
    for each in builds[:2]:
        assert each.spilled_bytes == 0
        assert all(".128" in load for load in re.findall(r"LDG\S*", each.assembly))
    assert {b.code for sizes in ((1, 1), (1, 16), (3, 47)) for b in builds_at(*sizes)} == {b.code for b in builds}


def test_every_layout_of_rope_builds():
    for case in CASES[2:]:
        build(ROTATE_HEADS, case, "sm_90")


MODULATED_NORM = dataclasses.replace(SPECS["layer_norm"], op=MODULATED[0])
JOIN_HEADS = dataclasses.replace(SPECS["rope"], op=JOINED[0])


@pytest.mark.parametrize(
    ("spec", "case"),
    [
        (MODULATED_NORM, modulated_case("", (1, 4608, 3072), "residual gate scale shift")),
        (JOIN_HEADS, joined_case("", (4608,), 24, 128, frozen=True)),
        (JOIN_HEADS, joined_case("", (32760,), 12, 128, columns=(1, 64), across_heads=True, tables="pairs")),
    ],
    ids=["adaLN", "Flux's heads", "Wan's heads"],
)
def test_the_kernels_of_a_diffusion_transformer_are_vectorised(spec, case):
    for each in build(spec, case, "sm_90"):
        assert each.spilled_bytes <= 16
        assert not re.findall(r"(?:LDG|STG)\S*\.U16", each.assembly)


def run_kernels_of_fused_programs():
    image = torch.empty(2, 320, 8, 8)
    forward_backward(MODULATED_NORM, MODULATED_CASES[1], torch.float16, "triton")
    forward_backward(JOIN_HEADS, JOINED_CASES[1], torch.float16, "triton")
    upsample_2x(add_bias_residual(image, torch.empty(320), image, 0.5))
    channels_last(torch.empty(320, 320, 3, 3).half())
    conv_by_im2col(image.half(), torch.empty(320, 320, 3, 3).half(), 1, 1)
    update(torch.empty(4, 9), torch.empty(9).half(), torch.empty(11), torch.empty(9).half(), torch.empty(9).half())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942"])
def test_the_kernels_that_only_a_fused_program_calls_build(arch):
    with torch.device("meta"), compiling_for(arch) as builds:
        run_kernels_of_fused_programs()
    assert [b.name for b in builds] == [
        "modulated_norm_kernel",
        "modulated_norm_backward_kernel",
        "join_heads_kernel",
        "join_heads_backward_kernel",
        *["conv2d_epilogue_kernel"] * 2,
        "transpose_weight_kernel",
        "im2col_kernel",
        "scheduler_step_kernel",
    ]


def run_frames():
    for channels, padding in ((96, Padding(zeros=1)), (1024, Padding(0, 1, 1, 1, 1, "reflect"))):
        x, vector = torch.empty(1, 4, 30, 52, channels).half().movedim(-1, 1), torch.empty(channels).half()
        options = FrameOptions(x.dtype, "l2", 1e-12, 2.0, "silu", padding, 2, x.dtype, x.dtype)
        frames_forward(x, x, *FrameTerms(vector, x, scale=vector[None]), options)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942"])
def test_the_kernel_between_3d_convolutions_builds_with_wide_stores(arch):
    with torch.device("meta"), compiling_for(arch) as builds:
        run_frames()
    assert [b.name for b in builds] == ["prepare_frames_kernel"] * 2
    for each in builds if arch == "sm_90" else ():
        assert each.spilled_bytes == 0
        assert all(".128" in access for access in re.findall(r"STG\S*", each.assembly))


@pytest.mark.parametrize(("arch", "rank"), [("sm_90", 16), ("sm_89", 64), ("gfx942", 8)])
def test_the_kernels_of_adapters_build(arch, rank, monkeypatch):
    monkeypatch.setattr(tiled, "run", lambda *_: None)
    with torch.device("meta"), compiling_for(arch) as builds:
        run_adapters(rank, magnitudes=arch == "sm_89")
    assert len({b.name for b in builds if b.name.startswith("lora")}) == 5 + (arch == "sm_90")
    assert [b.name for b in builds if not b.fits(TARGETS[arch])] == []
    assert arch != "sm_90" or all(b.spilled_bytes == 0 and re.search(r"LDG\S*\.128", b.assembly) for b in builds)
    if arch == "sm_90":
        assert_waits_before_touching_memory(builds)


def run_heads_of_trl(tokens, beta, trains):
    x, target = torch.empty(tokens, 1024).bfloat16().requires_grad_(), torch.empty(tokens).long()
    head = x, torch.empty(151_936, 1024).bfloat16().requires_grad_(trains), None
    with megawatt.use_backend("triton"):
        logged = token_statistics(*head, target, LogprobOptions(x.dtype, 1.0, None, entropy=True, is_top1=True))
        divergence, _ = token_divergence(head, head, DivergenceOptions(beta, x.dtype, 1.0, None, x.dtype, 1.0, None))
    torch.autograd.backward([logged.logprobs, divergence], [torch.empty(tokens)] * 2)


@pytest.mark.parametrize(
    ("arch", "beta", "trains"), [("sm_90", 0.5, False), ("sm_90", 1.0, True), ("gfx942", 0.0, False)]
)
def test_the_heads_of_trl_build_once_for_all_token_counts(arch, beta, trains, monkeypatch):
    def kernels(tokens):
        with torch.device("meta"), compiling_for(arch) as builds:
            run_heads_of_trl(tokens, beta, trains)
        return {b.code: b for b in builds}

    monkeypatch.setattr(tiled, "run", lambda *_: None)  # by default the GEMMs are cuBLAS's
    first = kernels(3000)
    assert len(first) == 5 - trains
    assert arch != "sm_90" or all(
        b.spilled_bytes <= 16 and re.search(r"LDG\S*\.128", b.assembly) for b in first.values()
    )
    assert kernels(1024).keys() == kernels(1025).keys() == first.keys()


@pytest.mark.smoke
def test_every_kernel_builds_for_sm_90(monkeypatch, tmp_path):
    """Builds one variant of each kernel. Those of decoding are built by tests/engines."""
    seen = set()

    def first_launch_only(run):
        def run_once(kernel, *args, **kwargs):
            if (name := kernel.name if isinstance(kernel, CudaKernel) else kernel.__name__) not in seen:
                seen.add(name)
                run(kernel, *args, **kwargs)

        return run_once

    with compiling_for("sm_90") as builds, monkeypatch.context() as patch:
        for kind in (JITFunction, CudaKernel):
            patch.setattr(kind, "run", first_launch_only(kind.run))
        for spec, backend in itertools.product(SPECS.values(), ("triton", "sm90")):
            for case in (*spec.benchmarks, *spec.samples, *spec.large_samples):
                with contextlib.suppress(megawatt.Unsupported):  # the last assertion shows if that leaves a kernel out
                    forward_backward(spec, case, torch.bfloat16, backend)
        for backend in ("triton", "sm90"):
            forward_backward(SPECS["linear"], FP8_LINEAR, torch.bfloat16, backend)
        forward_backward(ROTATE_HEADS, CASES[0], torch.bfloat16, "triton")
        with torch.device("meta"):
            run_paged_decoding_step()
            x, dt = torch.empty(1, 2, 16), torch.empty(1, 2)
            megawatt.ops.ssd_step(x, dt, dt[0], x, x, torch.empty(1, 2, 16, 16))
            megawatt.ops.causal_conv1d_step(dt, x, x[0])
            run_kernels_of_fused_programs()
            run_frames()
            layer = ChainLayer((0,), None, 5, 1, 2, False, 8, 1e-5, True, True)
            chain = ConvChain(1, ((256, 16), (256, 16)), (layer,), "mish")
            run_chain(torch.empty(1, 256, 16), torch.empty(256, 256, 5), *[None] * 8, chain)
            cast_at_once([torch.empty(64, 64), torch.empty(64)], torch.bfloat16)
            run_adapters(magnitudes=True)
            run_heads_of_trl(3000, 0.5, trains=False)
            for table in (None, torch.empty(16)):
                form, values = WeightFormat(8, 64, 64, torch.bfloat16), torch.empty(512, dtype=torch.int8)
                dequantize(weight := QuantizedWeight(form, values, torch.empty(8), table=table))
            packed_linear(quantize_input(torch.empty(1, 64).bfloat16(), InputQuantization(None, None)), weight, None)
        # The lab's verdicts mean nothing here, since no kernel runs. Without a GPU it compiles its CUDA C++ too.
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(os, "environ", dict(os.environ))  # or the command would switch to the interpreter
        cli.main(["lab", "--output", str(tmp_path)])
    assert [b.name for b in builds if b.shared_bytes > TARGETS["sm_90"].shared_bytes] == []
    assert_waits_before_touching_memory(builds)
    unseen = re.compile(r"megawatt\.(engines\.decode\.|lab\..*\.cu$)")  # the lab's CUDA C++ is not in `builds`
    built = {b.name for b in builds} - {"page_append_kernel"}  # which the lab's Decoder launches
    assert built == {name for name, place in launched_kernels() if not unseen.match(place)}


@pytest.mark.parametrize("case", SPECS["moe"].benchmarks[:3:2], ids=["fused gate", "biases and a gate of its own"])
def test_the_hopper_grouped_gemms_keep_their_wgmmas_in_flight(case):
    gemms = [b for b in build(SPECS["moe"], case, "sm_90", backend="sm90") if b.name == "grouped_gemm_sm90_kernel"]
    assert len(gemms) == 6
    assert [b.assembly.count("WARPGROUP.DEPBAR") for b in gemms] == [2] * 6
    assert ["LDGSTS" in b.assembly for b in gemms] == [True, False, True, True, False, True]  # those that gather
    assert max(b.spilled_bytes for b in gemms) <= 32


@pytest.mark.parametrize(("arch", "backend", "instruction"), [("sm_89", "triton", "QMMA"), ("sm_90", "sm90", "QGMMA")])
def test_experts_in_fp8_run_four_of_their_gemms_on_fp8_tensor_cores(arch, backend, instruction):
    case = Case("", **SPECS["moe"].benchmarks[0].arguments, precision="fp8")
    gemms = [b for b in build(SPECS["moe"], case, arch, backend=backend) if "grouped_gemm" in b.name]
    assert [instruction in b.assembly for b in gemms] == [True, True, True, False, True, False]
    assert backend == "triton" or max(b.spilled_bytes for b in gemms) <= 32


@pytest.mark.parametrize("case", [0, 2], ids=["one warpgroup", "two"])
def test_the_hopper_scans_keep_their_state_in_registers(case):
    builds = build(SPECS["gated_delta_rule"], SPECS["gated_delta_rule"].benchmarks[case], "sm_90", backend="sm90")
    scans, warpgroups = [b for b in builds if b.name == "chunk_scan_sm90_kernel"], 1 + case // 2
    assert [b.spilled_bytes for b in scans] == [0] * 3
    # Only the waits that the source has: ptxas adds its own where it gives up on overlapping a wgmma.
    assert [b.assembly.count("WARPGROUP.DEPBAR") for b in scans] == [warpgroups * count for count in (5, 3, 3)]
