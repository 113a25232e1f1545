"""`attention(precision="fp8")`: its error on hard inputs, its options, and the calls that it leaves in 16 bits."""

import re

import emulator
import pytest
import torch
from support import COMPILER, DEVICE, LAYOUTS, fenced, needs_fp8, randn
from torch.nn.attention.flex_attention import create_block_mask

import megawatt
from megawatt import ops
from megawatt.ops.attention import reference
from megawatt.ops.attention.fp8.kernel.forward import attend
from megawatt.ops.attention.fp8.problem import STEP, Fp8Options
from megawatt.ops.attention.fp8.sm90.quantize import quantize
from megawatt.runtime.backend_log import FALLBACK, BackendLog
from megawatt.runtime.device import is_hopper
from megawatt.runtime.offline import compiling_for, dry_running_on
from megawatt.runtime.targets import TARGETS

# P and V each round to 3 bits of mantissa, for 3.1% and 2.6%, and so 4.1% together. The scores add a little.
LIMIT = 0.05


@pytest.fixture(
    params=[pytest.param("triton", marks=[pytest.mark.slow, needs_fp8]), pytest.param("sm90", marks=pytest.mark.gpu)]
)
def backend(request):
    """Forces each kernel. The portable one takes long to compile, and is no GPU's default."""
    if request.param == "sm90" and not is_hopper(randn(1)):
        pytest.skip("needs a Hopper GPU")
    with megawatt.use_backend(request.param):
        yield request.param


def heads(
    batch=1, q_heads=1, kv_heads=1, seqlen_q=64, seqlen_k=300, head_dim=128, head_dim_v=None, dtype=torch.bfloat16
):
    sizes = (seqlen_q, q_heads, head_dim), (seqlen_k, kv_heads, head_dim), (seqlen_k, kv_heads, head_dim_v or head_dim)
    return [randn(batch, *size, dtype=dtype).transpose(1, 2) for size in sizes]


def in_fp8(q, k, v, **options):
    with BackendLog() as log:
        out = ops.attention(q, k, v, precision="fp8", **options)
    assert "fp8_attention" in dict(log.entries)
    return out


def exact(q, k, v, **options):
    return reference.attention(q.double(), k.double(), v.double(), **options)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def outliers(x, factor):
    return x * torch.where(torch.arange(x.shape[3], device=DEVICE) % 37 == 5, factor, 1)


def with_a_sink(q, k, v):
    """Lifts one key by 12 nats. Relative to it all others underflow in e4m3, yet they hold a quarter of the weight."""
    q[..., 0], k[..., 0], v[..., 0, :] = 8, 0, 0
    k[..., 0, :] = 0
    k[..., 0, 0] = 12 * 128**0.5 / 8
    return q, k, v


HARD_INPUTS = {
    "normal": lambda q, k, v: (q, k, v),
    "flat": lambda q, k, v: (q / 100, k, v),
    "peaked": lambda q, k, v: (q * 5, k, v),
    "a sink": with_a_sink,
    "rising scores": lambda q, k, v: (q + 1, k + torch.linspace(0, 4, k.shape[2], device=DEVICE)[:, None], v),
    "outliers in k and v": lambda q, k, v: (q, outliers(k, 100), outliers(v, 100)),
    "outliers in all": lambda q, k, v: (outliers(q, 20), outliers(k, 20), outliers(v, 20)),
    "large means": lambda q, k, v: (q + 5 * randn(128), k + 50 * randn(128), v + 10 * randn(128)),
    "outliers and means": lambda q, k, v: (outliers(q + 2, 10), outliers(k + 20, 30), outliers(v + 0.1, 30)),
    "tiny and huge": lambda q, k, v: (q * 1e-9, k * 1e9, v * 1e20),
}


def check_at_32k_keys(name):
    q, k, v = (x.bfloat16() for x in HARD_INPUTS[name](*heads(seqlen_k=32_760, dtype=torch.float32)))
    lost = STEP / 32_760 if name == "a sink" else 0  # the keys in the sink's own step do underflow
    assert error(in_fp8(q, k, v), exact(q, k, v)) ** 2 < LIMIT**2 + lost


@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.usefixtures("reference_ops")
def test_the_rounding_of_hard_inputs_errs_no_more_than_that_of_plain_ones(name):
    check_at_32k_keys(name)


# Each takes the interpreter several seconds.
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.gpu] * ("and means" not in x)) for x in HARD_INPUTS]
)
def test_a_kernel_takes_hard_inputs(name, backend):
    check_at_32k_keys(name)


def test_a_large_mean_in_v_does_not_drown_the_rest(backend):
    q, k, v = heads(dtype=torch.float16)
    q, v = q * 3, v + 20
    assert error(in_fp8(q, k, v) - 20, exact(q, k, v) - 20) < LIMIT


def keys_mask(batch, seqlen_k):
    """Hides a whole step and scattered keys, the end of the first sample, and all keys of the last sample."""
    mask = randn(batch, 1, 1, seqlen_k) < 0.5
    mask[..., :256] = mask[0, ..., 400:] = mask[-1] = False
    return mask


SHAPES = {
    "cross-attention": ({"seqlen_q": 150, "seqlen_k": 257}, {}),
    "heads of 64 in fp16": ({"q_heads": 2, "kv_heads": 2, "head_dim": 64, "dtype": torch.float16}, {"scale": -0.2}),
    "groups of 3, odd heads": ({"batch": 2, "q_heads": 3, "seqlen_k": 130, "head_dim": 40, "head_dim_v": 72}, {}),
    "causal, more keys": ({"seqlen_q": 140, "head_dim": 96, "head_dim_v": 64}, {"causal": True}),
    "causal, fewer keys": ({"seqlen_q": 420, "seqlen_k": 140, "head_dim": 64}, {"causal": True}),
    "masked": ({"batch": 3, "seqlen_k": 600, "head_dim": 64}, {"mask": keys_mask}),
    "one query": ({"q_heads": 4, "kv_heads": 2, "seqlen_q": 1}, {}),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.usefixtures("poisoned")
def test_a_kernel_errs_as_the_reference_does(name, backend):
    sizes, options = SHAPES[name]
    q, k, v = heads(**sizes)
    options = {key: value(len(k), k.shape[2]) if callable(value) else value for key, value in options.items()}
    out, expected = in_fp8(q, k, v, **options), exact(q, k, v, **options)
    modelled = reference.attention(q, k, v, precision="fp8", **options)
    assert (out.dtype, out.transpose(1, 2).is_contiguous()) == (q.dtype, True)
    assert 0.02 < error(modelled, expected) < LIMIT
    assert error(out, modelled) < 0.6 * error(modelled, expected)  # so most roundings are the same
    assert not out[expected == 0].any()


def test_hidden_keys_do_not_touch_the_result(backend):
    (q, k, v), mask = heads(batch=2, head_dim=64), keys_mask(2, 300)
    spoiled = (x.masked_fill(~mask.mT, value) for x, value in ((k, 1e30), (v, torch.nan)))
    assert torch.equal(in_fp8(q, k, v, mask=mask), in_fp8(q, *spoiled, mask=mask.expand(-1, -1, 64, -1)))


@pytest.mark.parametrize("spoiled", range(3), ids=list("qkv"))
def test_a_nan_reaches_the_outputs_that_depend_on_it(spoiled, backend):
    inputs = heads(head_dim=64)
    inputs[spoiled][0, 0, 7, 3] = torch.nan
    assert torch.equal(in_fp8(*inputs).isnan(), exact(*inputs).isnan())


def test_constant_inputs_are_exact(backend):
    q, k, v = (torch.full_like(x, value) for x, value in zip(heads(head_dim=64), (0, 3, -2), strict=True))
    assert (in_fp8(q, k, v) == -2).all()


@pytest.mark.parametrize("layout", ["transposed", "a chunk", "misaligned"])
def test_takes_any_strides(layout, backend):
    inputs = heads(seqlen_k=100, head_dim=64)
    assert error(in_fp8(*map(LAYOUTS[layout], inputs)), in_fp8(*inputs)) < 0.01


def test_replays_and_compiles(backend):
    compiled = torch.compile(ops.attention, fullgraph=True, backend=COMPILER)
    inputs = heads(seqlen_k=100, head_dim=64)
    expected = in_fp8(*inputs)
    for _ in range(3):  # the last is recorded
        in_fp8(*heads(seqlen_k=100, head_dim=64))
    assert torch.equal(in_fp8(*inputs), expected)
    assert torch.equal(compiled(*inputs, precision="fp8"), expected)


@pytest.mark.skipif(DEVICE != "cpu" or not emulator.IS_AVAILABLE, reason="needs the emulator and the interpreter")
@pytest.mark.parametrize(("head_dim", "head_dim_v"), [(128, 56), (40, 128)])
def test_the_hopper_pre_pass_feeds_the_portable_kernel(head_dim, head_dim_v):
    q, k, v = heads(2, 2, 1, 70, 150, head_dim, head_dim_v)
    q, k, mask = outliers(q + 1, 3), outliers(k + 9, 3), randn(2, 150) < 1
    with emulator.emulating(seed=1):
        rounded = quantize(q, k, v, mask, Fp8Options(head_dim**-0.5, causal=False))
    attend(rounded, out := q.new_empty(2, 2, 70, head_dim_v), 150, causal=False)
    assert error(out, reference.attention(q, k, v, mask=mask[:, None, None], precision="fp8")) < 0.02


@pytest.mark.parametrize("backend", [pytest.param("sm90", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("head_dim", "causal"), [(128, False), (64, False), (128, True)])
def test_many_tiles_on_each_sm_repeat_exactly_and_stay_in_bounds(head_dim, causal, backend):
    inputs = [x.contiguous() for x in heads(3, 8, 8, 2100, 700, head_dim)]
    outs = [in_fp8(*(fenced(x, at_end) for x in inputs), causal=causal) for at_end in (False, True)]
    expected = exact(*inputs, causal=causal)
    assert torch.equal(*outs)
    assert ((outs[0] - expected).norm(dim=3) <= 2 * LIMIT * expected.norm(dim=3)).all()


@pytest.mark.parametrize(
    ("reason", "sizes", "options"),
    [
        ("no backward", {}, {}),
        ("head sizes up to 128", {"head_dim": 136}, {}),
        ("no float64", {"dtype": torch.float64}, {}),
        ("no empty", {"seqlen_k": 0}, {}),
        ("no option but", {}, {"softcap": 5.0}),
        ("no option but", {}, {"window": 9}),
        ("no option but", {}, {"return_lse": True}),
        ("no option but", {}, {"bias": torch.ones(300)}),
        ("same for all heads and queries", {}, {"mask": torch.ones(64, 300, dtype=torch.bool).tril()}),
    ],
)
@pytest.mark.usefixtures("reference_ops")
def test_other_calls_keep_their_dtype_and_say_why(reason, sizes, options):
    q, k, v = heads(**sizes)
    q.requires_grad_(reason == "no backward")
    options = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in options.items()}
    with BackendLog() as log:
        out = ops.attention(q, k, v, precision="fp8", **options)
    torch.testing.assert_close(out, ops.attention(q, k, v, **options), atol=0, rtol=0)
    assert reason in dict(log.entries)[FALLBACK]


@pytest.mark.compile
@pytest.mark.parametrize(
    ("arch", "seqlen_q", "seqlen_k", "reason"),
    [
        ("sm_90", 4608, 4608, None),
        ("sm_90", 32760, 512, "few tokens"),
        ("sm_90", 77, 32760, "few tokens"),
        ("sm_89", 4608, 4608, "Hopper"),
    ],
)
def test_by_default_it_runs_only_where_it_gains(arch, seqlen_q, seqlen_k, reason):
    q, k = (torch.empty(1, 24, length, 128, dtype=torch.bfloat16, device="meta") for length in (seqlen_q, seqlen_k))
    with dry_running_on(TARGETS[arch]), BackendLog() as log:
        ops.attention(q, k, k, precision="fp8")
    ran = dict(log.entries)
    assert ran.get("fp8_attention") == ("sm90" if reason is None else None)
    assert reason is None or reason in ran[FALLBACK]


@pytest.mark.usefixtures("reference_ops")
def test_a_block_mask_is_not_dropped():
    q, k, v = heads(seqlen_q=256, seqlen_k=256)
    block_mask = create_block_mask(lambda _, __, row, col: col <= row, None, None, 256, 256, device=DEVICE)
    out = ops.attention(q, k, v, block_mask=block_mask, precision="fp8")
    assert error(out, exact(q, k, v, causal=True)) < 0.01


def test_an_unknown_precision_is_an_error():
    with pytest.raises(ValueError, match="precision must be None or 'fp8', got 'int4'"):
        ops.attention(*heads(), precision="int4")


def build(arch, backend, head_dim=128, **options):
    q = torch.empty(1, 8, 4096, head_dim, dtype=torch.bfloat16, device="meta")
    with compiling_for(arch) as builds, megawatt.use_backend(backend):
        ops.attention(q, q, q, precision="fp8", **options)
    assert all(each.shared_bytes <= TARGETS[arch].shared_bytes for each in builds)
    return builds


@pytest.mark.compile
@pytest.mark.parametrize(("head_dim", "causal"), [(128, False), (128, True), (64, False)])
def test_the_hopper_kernel_keeps_its_wgmmas_asynchronous(head_dim, causal):
    _, pre_pass, kernel = build("sm_90", "sm90", head_dim, causal=causal)
    assert (pre_pass.spilled_bytes, kernel.spilled_bytes) == (0, 0)
    assert all(instruction in kernel.assembly for instruction in ("IGMMA", "QGMMA", "UTMALDG", "USETMAXREG"))
    assert kernel.assembly.count("WARPGROUP.DEPBAR") < len(re.findall("[IQ]GMMA", kernel.assembly)) / 2


@pytest.mark.compile
def test_the_portable_kernel_needs_fp8_tensor_cores():
    assert re.search("IMMA.*QMMA", build("sm_89", "triton", causal=True)[-1].assembly, re.DOTALL)
    with pytest.raises(megawatt.Unsupported, match="sm_89 or later, and this is sm_80"):
        build("sm_80", "triton")
