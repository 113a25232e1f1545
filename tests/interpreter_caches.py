"""Caches what Triton's interpreter derives anew for every value and every launch, which shortens the interpret tier."""

import functools
import inspect

import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def install():
    _cache_numpy_dtypes()
    _cache_block_types()
    _cache_shapes_of_tensors()
    _cache_types_of_shapes()
    _skip_broadcasts_within_a_type()
    _cache_names_of_builtins()
    if not torch.cuda.is_available():
        _skip_copies_to_the_host()


def _cache_numpy_dtypes():
    original, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if dtype.name not in known:
            known[dtype.name] = original(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_dtype


def _cache_block_types():
    original, known = tl.block_type.__init__, {}

    def init(self, element_ty, shape):
        key = (element_ty.name, *[size.value if type(size) is tl.constexpr else size for size in shape])
        if key not in known:
            original(self, element_ty, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key])

    tl.block_type.__init__ = init


def _cache_shapes_of_tensors():
    original, known = tl.tensor.__init__, {}

    def init(self, handle, type):
        if type.name not in known:
            original(self, None, type)
            known[type.name] = vars(self).copy()
        vars(self).update(known[type.name], handle=handle)

    tl.tensor.__init__ = init


def _cache_types_of_shapes():
    original = tl.core._type_for_tuple_values
    type_of_shape = functools.cache(original)

    def type_of_tuple(values, fields=None):
        sizes = tuple([x.value if type(x) is tl.constexpr else x for x in values])
        return type_of_shape(sizes) if fields is None and {*map(type, sizes)} <= {int} else original(values, fields)

    tl.core._type_for_tuple_values = type_of_tuple


def _skip_broadcasts_within_a_type():
    original = TritonSemantic.broadcast_impl_value

    def broadcast(self, lhs, rhs):
        return (lhs, rhs) if lhs.type.name == rhs.type.name else original(self, lhs, rhs)  # a name has the shape

    TritonSemantic.broadcast_impl_value = broadcast


def _skip_copies_to_the_host():
    """They also leave a reference cycle, which would hold each argument's storage until the next collection."""
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def _cache_names_of_builtins():
    @functools.cache
    def builtins_of(owner):
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner, builder, scope):
        for name in builtins_of(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtins
