"""What `define` promises around any launcher. The launchers here are plain PyTorch."""

import pytest
import torch
from support import COMPILER, randn

import megawatt
from megawatt.cli import main
from megawatt.extend import Case, CudaFunction, define, normal, tuned

pytestmark = pytest.mark.usefixtures("no_users_ops")
SAMPLES = [Case("plain", x=normal(3, 4))]


def both(x, bias=None, *, gain=2.0, flip: bool = False):
    y = gain * x.sin() + (0 if bias is None else bias)
    return -y if flip else y, x


def launcher(x, bias, **options):
    assert x.is_contiguous()
    assert not torch.is_autocast_enabled(x.device.type)
    return both(x, bias, **options)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_without_a_backward_the_reference_s_is_used(compiles, has_bias):
    op = define(both, triton=launcher, samples=SAMPLES)
    run = torch.compile(op, backend=COMPILER, fullgraph=True, dynamic=True) if compiles else op
    x, bias = randn(4, 3, grad=True), randn(4, grad=True) if has_bias else None
    with megawatt.use_backend("triton"), torch.autocast(x.device.type):
        found, same = run(x.T, bias=bias, gain=3.0, flip=True)
    expected, leaves = both(x.T, bias, gain=3.0, flip=True)[0], [x, *[bias] * has_bias]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), leaves)) for y in (found, expected)))
    assert same.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_an_error_in_a_launcher_is_no_fallback_and_float64_takes_the_reference():
    op = define(both, triton=lambda x, bias, **_: x, samples=SAMPLES)
    with pytest.raises(TypeError, match="must return 2 tensor"):
        op(randn(2))
    assert op(randn(2).double())[0].dtype == torch.float64
    op = define(both, triton=(launcher, lambda dy, dsame, x, bias, **_: (dy.sum(), None)), samples=SAMPLES)
    with pytest.raises(ValueError, match=r"gradient 0 .* shape \[2\]"):
        op(randn(2, grad=True))[0].sum().backward()


def softmax(x):
    return x


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: define(both, samples=SAMPLES), "needs a kernel"),
        (lambda: define(both, triton=3, samples=SAMPLES), "triton must be a forward"),
        (lambda: define(both, triton=launcher, samples=[]), "at least one Case"),
        (lambda: define(lambda x: x, triton=launcher, samples=SAMPLES), "plain name"),
        (lambda: define(softmax, triton=launcher, samples=SAMPLES), "megawatt has an op named softmax"),
        (lambda: define(torch.nn.functional.relu, triton=launcher, samples=SAMPLES), "inplace.*keyword-only"),
        (lambda: define(both, triton=launcher, samples=SAMPLES)(3), "x must be a tensor"),
        (lambda: define(both, triton=launcher, samples=SAMPLES)(randn(2), None, 3.0), "takes the tensors"),
        (lambda: define(both, triton=launcher, samples=SAMPLES)(randn(2), gian=3.0), r"keywords \(gain, flip\)"),
        (lambda: tuned("key", [64, 128], randn(1)), "NamedTuples"),
        (lambda: CudaFunction("", "f")(1, 1, torch.ones(1)), "needs tensors on one GPU"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_a_file_must_be_there_and_define_an_op(tmp_path, capsys):
    path = tmp_path / "mine.py"
    assert main(["check", str(path)]) == 2
    path.write_text("")
    assert main(["check", str(path)]) == 2
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()][-1] == "megawatt.extend.define"


@pytest.mark.gpu
def test_arguments_of_cuda_take_the_declared_types():
    source = """extern "C" __global__ void fill(double* y, float a, long long b, unsigned c, /* d, */ const int* none) {
      y[threadIdx.x] = a + b + c + MORE + (none != nullptr);
    }"""
    fill, y = CudaFunction(source, "fill"), randn(2).double()
    fill(1, 2, y, 1, -3, 1 << 31, None, MORE=2)
    assert y.tolist() == [float(torch.tensor(2.0**31))] * 2
    for wrong in ((y, 1, 2.5, 3, None), (y, y, 2, 3, None), (y, 1, 2, 1 << 32, None), (y, 1, 2, 3, 4), (y,)):
        with pytest.raises(TypeError, match="fill"):
            fill(1, 2, *wrong, MORE=2)
    with pytest.raises(ValueError, match="no extern"):
        CudaFunction(source, "other")(1, 1, y, MORE=0)
    with pytest.raises(RuntimeError, match="MORE"):
        fill(1, 2, y, 1, 2, 3, None)
