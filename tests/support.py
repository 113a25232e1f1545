"""Helpers that the tests of ops share."""

import types

import pytest
import torch

from megawatt.harness.check import check_inputs
from megawatt.ops.spec import all_specs
from megawatt.runtime.device import device_info
from megawatt.runtime.targets import TARGETS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILER = "inductor" if DEVICE == "cuda" else "aot_eager"
SPECS = all_specs()
every_op = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
slow_on_a_gpu = pytest.mark.slow if DEVICE == "cuda" else lambda test: test  # where it compiles many kernels
HAS_FP8 = DEVICE == "cpu" or device_info(torch.empty(0, device=DEVICE)).capability >= 89
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="needs FP8")
LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "a chunk": lambda x: torch.cat((x, x), -1)[..., x.shape[-1] :],
    "reversed axes": lambda x: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
    "misaligned": lambda x: torch.cat((x.flatten()[:1], x.flatten()))[1:].view(x.shape),
}


def has_megakernel():
    return device_info(randn(1)).capability >= 80


def as_older_gpu():
    """Returns a target with sm_80's instructions and sm_89's shared memory, whose code this machine can run."""
    real_arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if DEVICE == "cuda" else ""
    return TARGETS["sm_80"]._replace(shared_bytes=TARGETS["sm_89"].shared_bytes, real_arch=real_arch)


def tensor(values, dtype=torch.float32, grad=False):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=grad)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def zeros(*shape, dtype=torch.float32, grad=False):
    return torch.zeros(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def fenced(x, at_end):
    """Returns a copy on the GPU at the start or the end of its own mapping, with unmapped pages on either side."""
    from cuda.bindings import driver

    page, size = 2 << 20, x.numel() * x.itemsize
    mapped, kind, access = -(-size // page) * page, driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    start = int(driver.cuMemAddressReserve(mapped + 2 * page, page, 0, 0)[1]) + page
    assert not driver.cuMemMap(start, mapped, 0, driver.cuMemCreate(mapped, kind, 0)[1], 0)[0]
    assert not driver.cuMemSetAccess(start, mapped, [access], 1)[0]
    interface = {"shape": (size,), "typestr": "|u1", "data": (start + at_end * (mapped - size), False), "version": 3}
    raw = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return raw.view(x.dtype).view(x.shape).copy_(x.detach()).detach().requires_grad_(x.requires_grad)


def saved_bytes(forward, parameters):
    sizes = {}

    def pack(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        forward()
    skipped = {parameter.untyped_storage().data_ptr() for parameter in parameters}
    return sum(size for address, size in sizes.items() if address not in skipped)


def assert_values(found, expected, atol=1e-4):
    expected = torch.as_tensor(expected, dtype=torch.float64, device=found.device).expand(found.shape)
    torch.testing.assert_close(found.detach().double(), expected, rtol=0, atol=atol, equal_nan=True)


def assert_accurate(name, inputs, backend="triton"):
    errors = check_inputs(SPECS[name], inputs, backend)
    assert [error for error in errors if not error.ok] == []
