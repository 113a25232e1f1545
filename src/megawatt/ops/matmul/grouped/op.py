"""The grouped matmul: validation, autograd and the choice of backend."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.grouped import reference
from megawatt.ops.matmul.grouped.engines import GroupedWork, backends
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import INDEX_DTYPES, check_tensor
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backends import Dispatcher
from megawatt.runtime.private import assert_async


class GroupedOptions(NamedTuple):
    engine: str
    saves_a: bool


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Returns [T, N], in which each of E consecutive groups of the rows of a [T, K] is multiplied by its b [E, K, N].

    `offsets` [E] holds the row at which each group ends, as in `torch.nn.functional.grouped_mm`. It may also begin with
    a zero, as `cu_seqlens` does, and stays on the GPU. A group may be empty, and rows past the last group give zeros.
    """
    a, b = cast_for_matmul(a), cast_for_matmul(b)
    check_tensor("a", a)
    check_tensor("b", b, same_device_as=a, dtypes=(a.dtype,))
    if a.ndim != 2:
        raise ValueError(f"a must have shape [T, K], got {list(a.shape)}")
    if b.ndim != 3 or b.shape[1] != a.shape[1] or not len(b):
        raise ValueError(f"b must have shape [E, {a.shape[1]}, N] with E at least 1, got {list(b.shape)}")
    check_tensor("offsets", offsets, same_device_as=a, dtypes=INDEX_DTYPES)
    if offsets.shape == (len(b) + 1,):
        assert_async(offsets[0] == 0, "offsets must begin with zero if it has one more element than there are groups")
        offsets = offsets[1:]
    check_tensor("offsets", offsets, shape=b.shape[:1], dtypes=INDEX_DTYPES)
    if a.is_cpu:  # on a GPU, a kernel or the reference checks the same
        sizes = F.pad(offsets, (1, 0)).diff()
        assert_async((sizes >= 0).all() & (offsets[-1] <= len(a)), reference.BAD_OFFSETS)
    out: Tensor = _grouped_matmul(GroupedWork((a, b, offsets), b.shape[1:], len(a) // len(b)), a, b, offsets)
    return out


def _keep(inputs: Tensors, results: Tensors, options: GroupedOptions) -> Tensors:
    a, b, _ = inputs
    return a if options.saves_a else None, b, *results[1:]


_kernel = KernelOp(
    "megawatt.ops.matmul.grouped.launchers:grouped_matmul", GroupedOptions, inputs=3, outputs=1, extras=1, keep=_keep
)


def _run(engine: str, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    out: Tensor = _kernel(a, b, offsets, GroupedOptions(engine, needs_gradient(b)))[0]
    return out


_grouped_matmul = Dispatcher("grouped_matmul", *backends(_run, reference.grouped_matmul))
