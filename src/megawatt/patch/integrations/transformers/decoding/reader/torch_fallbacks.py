"""Has a copy of a recurrent layer call transformers' PyTorch functions, which run on the CPU.

Their wrappers would call the GPU kernels of flash-linear-attention if that is installed, and warn if it is not.
"""

import inspect
import types
from typing import Any

from megawatt.graph.overlay import with_globals
from megawatt.patch.integrations.transformers.recurrent.routing import DISPATCHER, function_of, is_helper


def use_torch_fallbacks(mixer: Any) -> None:
    vars(mixer)["forward"] = types.MethodType(_with_fallbacks(type(mixer).forward), mixer)


def _with_fallbacks(function: Any) -> Any:
    inner, replacements = inspect.unwrap(function), {}
    for name in inner.__globals__.keys() & inner.__code__.co_names:
        named = function_of(inner.__globals__[name])
        if type(named) is types.FunctionType and named.__code__.co_qualname.startswith(DISPATCHER):
            replacements[name] = vars(named)["__wrapped__"]
        elif type(named) is types.FunctionType and is_helper(name):
            replacements[name] = _with_fallbacks(named)
    return with_globals(function, replacements) or function
