"""FSDP1 and DeepSpeed's ZeRO-3, which leave a weight without its shape and its values between calls."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.patch.integrations.hooks import with_attribute
from megawatt.runtime.private import FLAT_PARAMETER, flattened_by, is_fsdp1_unit

ZERO_3 = "ZeRO-3"
ONE_BY_ONE = f"{ZERO_3} gathers the weights one module at a time"


def gatherer_of(module: nn.Module) -> str | None:
    """Returns the library that gathers weights when the module is called. A trace must not start that collective."""
    if "ds_id" in vars(module) and "deepspeed" in sys.modules:
        return ZERO_3
    return "FSDP1" if is_fsdp1_unit(module) else None


def is_partitioned(weight: Any) -> bool:
    """Returns whether the weight is ZeRO-3's, which is empty outside the calls of its module."""
    return hasattr(weight, "ds_id")


def has_shapeless_weights(root: nn.Module) -> bool:
    return bool(_stand_ins_for(root))


@contextlib.contextmanager
def whole_shapes(root: nn.Module) -> Iterator[None]:
    """Gives each sharded weight a stand-in of its whole shape on the meta device, with no communication."""
    with contextlib.ExitStack() as stack:
        for module, stand_ins in _stand_ins_for(root).items():
            kept = {name: x for name, x in module._parameters.items() if name != FLAT_PARAMETER}
            stack.enter_context(with_attribute(module, "_parameters", kept | stand_ins))
            for name in stand_ins.keys() & vars(module).keys():  # FSDP1 leaves views of freed memory there
                stack.enter_context(with_attribute(module, name, stand_ins[name]))
        yield


@contextlib.contextmanager
def as_before_sharding(root: nn.Module) -> Iterator[None]:
    """Shows the model with whole shapes and without FSDP1's wrappers, so that all ranks find the same patterns."""
    with whole_shapes(root), contextlib.ExitStack() as stack:
        for module in list(root.modules()):
            if units := {name: x.module for name, x in module._modules.items() if x is not None and is_fsdp1_unit(x)}:
                stack.enter_context(with_attribute(module, "_modules", {**module._modules, **units}))
        yield


def _stand_ins_for(root: nn.Module) -> dict[nn.Module, dict[str, nn.Parameter]]:
    found, partitioned = defaultdict[nn.Module, dict[str, nn.Parameter]](dict), dict[int, nn.Parameter]()
    for part in root.modules():
        for places, shape, flat in flattened_by(part) if is_fsdp1_unit(part) else ():
            stand_in = _stand_in(shape, flat)
            for module, name in places:
                found[module][name] = stand_in
        for name, x in part._parameters.items():  # a lookup in ZeRO-3's dict may gather
            if x is not None and is_partitioned(x):
                found[part][name] = partitioned.setdefault(id(x), _stand_in(vars(x)["ds_shape"], x))
    return found


def _stand_in(shape: torch.Size, like: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=like.dtype, device="meta"), like.requires_grad)
