"""What tests of ops share."""

import pytest
import torch

from megawatt.harness.check import check_inputs
from megawatt.ops.spec import all_specs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILER = "inductor" if DEVICE == "cuda" else "aot_eager"
SPECS = all_specs()
every_op = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


def tensor(values, dtype=torch.float32, grad=False):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=grad)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def zeros(*shape, dtype=torch.float32, grad=False):
    return torch.zeros(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def assert_values(found, expected, atol=1e-4):
    expected = torch.as_tensor(expected, dtype=torch.float64, device=found.device).expand(found.shape)
    torch.testing.assert_close(found.detach().double(), expected, rtol=0, atol=atol, equal_nan=True)


def assert_accurate(name, inputs, backend="triton"):
    errors = check_inputs(SPECS[name], inputs, backend)
    assert [error for error in errors if not error.ok] == []
