import pytest
import torch
from sanitizer import assert_clean, each_tool
from support import DEVICE, assert_accurate, assert_values, randn, tensor, zeros

import megawatt
from megawatt import ops
from megawatt.harness.check import run_forward_backward
from megawatt.ops.group_norm import op
from megawatt.ops.group_norm.spec import channels_last
from megawatt.ops.spec import Case, normal

pytestmark = pytest.mark.usefixtures("triton_forced", "poisoned")
LAYOUTS = pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["contiguous", "channels_last"]
)


@LAYOUTS
@pytest.mark.parametrize("side", [32, 128], ids=["one kernel", "three"])
def test_a_large_mean_costs_no_precision(layout, side):
    signs = tensor([1, -1]).repeat(2 * side * side).view(1, 4, side, side)
    y = ops.group_norm((4096 + signs).contiguous(memory_format=layout), 2)
    assert y.is_contiguous(memory_format=layout)
    assert_values(y, signs, 1e-5)
    assert_values(ops.group_norm(torch.full_like(y, 100), 2), 0, 0)


@LAYOUTS
@pytest.mark.parametrize("side", [32, 128], ids=["one kernel", "three"])
def test_an_outlier_costs_no_precision(layout, side):
    x = randn(3, 2, side, side)
    for sample in range(3):
        x[sample, :, (sample + 1) * side // 4, 0] = 1e3
    assert_accurate("group_norm", {"x": x.contiguous(memory_format=layout).requires_grad_(), "groups": 1})


def test_a_sum_over_the_batch_drops_no_small_sample():
    bias, upstream = zeros(2).requires_grad_(), zeros(33, 2, 1)
    upstream[0], upstream[16], upstream[32] = 2**25, 1, -(2**25)
    ops.group_norm(randn(33, 2, 1), 1, bias=bias).backward(upstream)
    assert_values(bias.grad, 1, 0)


@pytest.fixture
def _no_tf32():
    """Disables TF32, which PyTorch allows in convolutions by default and which cannot hold 4097."""
    flags = torch.backends.cudnn.conv
    previous, flags.fp32_precision = flags.fp32_precision, "ieee"
    yield
    flags.fp32_precision = previous


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.usefixtures("_no_tf32")
def test_a_large_mean_costs_a_convolution_s_norm_no_precision(dims):
    x = tensor([4097, 4095]).repeat(1, 4, *[16] * dims)
    y = ops.conv_group_norm(x, torch.eye(4, device=x.device).view(4, 4, *[1] * dims), None, 2)
    assert_values(y, x - 4096, atol=1e-3)


@pytest.mark.parametrize("activation", ["silu", "mish", "gelu"])
@pytest.mark.parametrize("convolves", [False, True])
def test_no_activation_overflows(activation, convolves):
    x, bias = zeros(1, 4, 3), tensor([-1e4, -100, 100, 1e4], grad=True)
    convolution = (torch.eye(4, device=x.device)[..., None], None) if convolves else ()
    y = (ops.conv_group_norm if convolves else ops.group_norm)(x, *convolution, 2, None, bias, activation=activation)
    y[..., 0].sum().backward()
    assert_values(y[0, :, 0], [0, 0, 100, 1e4], atol=1e-3)
    assert_values(bias.grad, [0, 0, 1, 1])


@pytest.mark.usefixtures("_no_tf32")
def test_a_large_mean_costs_a_large_channels_last_conv2d_no_precision():
    signs = tensor([1, -1]).repeat(2 * 100 * 102).view(1, 4, 100, 102)
    x = (4096 + signs).contiguous(memory_format=torch.channels_last)
    assert_values(ops.conv_group_norm(x, torch.eye(4, device=DEVICE)[..., None, None], None, 2), signs, 1e-5)


def test_an_empty_batch_gives_an_empty_result():
    assert ops.conv_group_norm(randn(1, 5, 5, 4).movedim(-1, 1)[:0], randn(6, 4, 3, 3), None, 2).shape == (0, 6, 3, 3)


def test_squares_past_the_range_of_fp16():
    assert_values(ops.group_norm(tensor([[[6e4, -6e4] * 9]], torch.float16), 1), [1, -1] * 9, 1e-3)


@LAYOUTS
def test_a_nan_stays_in_its_group(layout):
    x = randn(2, 6, 80, 80).contiguous(memory_format=layout)
    x[1, 3, 7, 7] = torch.nan
    assert ops.group_norm(x, 2).isnan().flatten(2).all(2).tolist() == [[False] * 6, [False] * 3 + [True] * 3]


@LAYOUTS
@pytest.mark.parametrize(("groups", "side"), [(2, 5), (2, 77), (6, 5)])
def test_a_bias_and_an_embedding_fold_in(layout, groups, side):
    inputs = {"x": randn(2, 6, side, side).contiguous(memory_format=layout).requires_grad_()}
    inputs |= {
        name: randn(*(2, 6)[name in ("conv_bias", "weight", "bias") :], grad=True) for name in op.GroupNormTerms._fields
    }

    def run(x, **terms):
        return op.run_group_norm(x, op.GroupNormTerms(**terms), op.GroupNormOptions(groups, 1e-5, "silu", x.dtype))

    ours = run_forward_backward(run, inputs)
    with megawatt.use_backend("reference"):
        exact = run_forward_backward(run, {name: x.detach().double().requires_grad_() for name, x in inputs.items()})
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=2e-5 * side)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ops.group_norm(x, 4), ValueError, "groups must divide the 6 channels"),
        (lambda x: ops.group_norm(x, 0), ValueError, "groups must be at least 1"),
        (lambda x: ops.group_norm(x, 2.0), TypeError, "groups must be an integer"),
        (lambda x: ops.group_norm(x, 2, activation="tanh"), ValueError, "activation must be one of"),
        (lambda x: ops.group_norm(x, 2, shift=randn(6)), ValueError, r"shift must have shape \[2, 6\]"),
        (lambda x: ops.conv_group_norm(x, randn(4, 6, 9), None, 2), ValueError, "must be no smaller than"),
        (lambda x: ops.conv_group_norm(x, randn(4, 6, 3), None, 2, stride=0), ValueError, "stride must be at least"),
        (lambda x: ops.conv_group_norm(x, randn(4, 6, 3), None, 2, padding=(1, 1)), ValueError, "padding must be"),
    ],
)
def test_bad_options_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call(randn(2, 6, 5))


@pytest.mark.gpu
def test_split_k_conv1d_is_deterministic():
    x, weight = randn(2, 1024, 4), randn(1024, 1024, 5)
    first, *others = (ops.conv_group_norm(x, weight, None, 8, padding=2, activation="mish") for _ in range(1000))
    assert torch.equal(torch.stack(others), first.expand(999, -1, -1, -1))


@pytest.mark.gpu
@pytest.mark.whole_gpu
@LAYOUTS
def test_offsets_past_32_bits(layout):
    x = torch.empty(17, 128, 1024, 1024, dtype=torch.bfloat16, device=DEVICE, memory_format=layout).normal_()
    whole, alone = (
        run_forward_backward(lambda x: ops.group_norm(x, 32)[-1], {"x": part.requires_grad_()})
        for part in (x, x.detach()[-1:])
    )
    torch.testing.assert_close((whole["output 0"], whole["dx"][-1:]), tuple(alone.values()), atol=0.03, rtol=0.02)


@pytest.mark.gpu
def test_groups_that_straddle_tiles():
    for groups, width in ((32, 10), (5, 200), (130, 1), (32, 30)):
        case = Case("", x=channels_last(normal(2, groups * width, 131, 127)), groups=groups, activation="silu")
        assert_accurate("group_norm", case.inputs(torch.float16, DEVICE))


@pytest.mark.gpu
@each_tool
def test_the_sanitizer_finds_nothing(tool):
    assert_clean(
        tool,
        """
for x in (randn(2, 90, 23, 29), randn(2, 23, 29, 90).movedim(-1, 1), randn(3, 7, 15).mT):
    both_ways(ops.group_norm(x, 3, activation="silu"))
both_ways(ops.conv_group_norm(randn(2, 70, 9), randn(36, 70, 5), randn(36), 2, stride=2, padding=2))
""",
    )
