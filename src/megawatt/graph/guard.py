"""The guard, which records all that traced code may have read besides its arguments, and detects changes to it."""

import contextvars
import enum
import functools
import gc
import itertools
import numbers
import operator
import sys
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megawatt.graph.composite import CompositeParts, composite_of
from megawatt.graph.equality import are_same, contents_of, is_same
from megawatt.graph.origin import bindings_of, is_installed, is_library, is_library_hook, with_inner_code
from megawatt.graph.proxy import target_of
from megawatt.runtime.private import (
    FLAT_PARAMETER,
    OpOverloadPacket,
    base_of,
    dict_version,
    no_dispatch_modes,
    no_subclass_functions,
    no_torch_functions,
)

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IMPLICIT = ("forward", "__call__", "__getattr__", "__getattribute__", "_modules")  # read without being named
# What every module has for its state_dict and for its hooks' options, and no forward reads.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules", *HOOKS}
IMMUTABLE = (
    type(None), type(...), numbers.Number, str, bytes, range, slice, torch.dtype, torch.device, torch.Size,
    torch.layout, torch.memory_format, types.MethodDescriptorType, types.WrapperDescriptorType,
    types.GetSetDescriptorType, types.ClassMethodDescriptorType, np.ufunc,
)  # fmt: skip
CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque)
_TRANSPARENT = (object, *CONTAINERS, types.SimpleNamespace)
_PURE_MODULES = ("_functools", "_operator", "cmath", "collections", "functools", "itertools", "math", "operator")
_IMPURE_BUILTINS = frozenset({
    "__import__", "breakpoint", "compile", "delattr", "dir", "eval", "exec", "getattr", "globals", "hash", "id",
    "input", "locals", "print", "setattr", "vars",
})  # fmt: skip
METADATA = operator.attrgetter("__class__", "dtype", "shape", "requires_grad", "device")
_CODE, _DEFAULTS = operator.attrgetter("__code__"), operator.attrgetter("__defaults__")
_AUTOCAST_SETTINGS = operator.attrgetter("device", "fast_dtype", "_enabled")
_LRU_CACHE: Any = type(functools.lru_cache(len))
_MISSING = object()
_UNVERSIONED: dict[Any, Any] = {}  # stands for a container that is no plain dict


class _Attributes:
    """A live view of the tensors that some attributes hold."""

    def __init__(self, attributes: dict[str, Any], names: Sequence[str]) -> None:
        self._attributes, self._names = attributes, names

    def __iter__(self) -> Iterator[Tensor]:
        return (x for x in map(self._attributes.get, self._names) if isinstance(x, Tensor))


class Guard:
    """A snapshot of the state that a trace depends on.

    It compares by identity and by version, in a few loops that Python runs in C, since a U-Net has 20,000 things to
    compare.

    It holds every attribute of each object that it has reached. It goes on into an attribute once some code has named
    it, so a reference to a trainer that the forward never reads is not followed. Parameters and buffers may be
    exchanged for others of the same shape and dtype, since a replay takes them from their modules. So may the parts of
    a composite parameter, such as a quantised weight's scales.

    Attributes named in `ignored` may change freely. A trace that computes with a tensor in one is refused.
    """

    has_backward = True  # or else nobody sees whether a result of the traced code requires a gradient
    is_filling_a_cache = False  # one of `caches` is running, which later calls will skip

    def __init__(self, root: nn.Module, ignored: Container[str] = ()) -> None:
        self.root, self.modules, self._ignored = root, list(root.modules()), ignored
        self.opaque: dict[str, Any] = {}  # by name, the values whose state cannot be seen
        self.names = set(_IMPLICIT)  # all that the traced code has named
        self.codes: set[int] = set()  # the ids of the code of the functions that it has reached
        self.caches: dict[int, Any] = {}  # the libraries' `lru_cache`s that it has reached, by the id of their code
        self.class_attributes: list[tuple[type, str, Any]] = []  # each class, name and value that it has reached
        self.on_new_container: Callable[[Any], None] | None = None
        self._containers: dict[int, Any] = {}
        self._empty, self._sized, self._lengths = list[Any](), list[Any](), list[int]()
        self._objects, self._types = list[Any](), list[type]()
        self._sequences, self._elements = list[Any](), list[Any]()  # the lists and sets, and all that they hold
        # For each other container that is not empty: a function that reads its items, and what that read.
        self._items: list[tuple[Callable[[], Sequence[Any]], Sequence[Any]]] = []
        self._dicts, self._versions = list[dict[Any, Any]](), list[int | None]()
        # For each function that reads values: the columns of its arguments, and what it read.
        self._reads: dict[Callable[..., Any], tuple[list[list[Any]], list[Any]]] = {}
        self._tensor_views, self._metadata, self._attribute_counts = list[Iterable[Any]](), list[Any](), list[int]()
        # Tied weights are found by the index at which each tensor first occurs.
        self._first_indices, self._ties = dict[int, int](), list[int]()
        self._seen: dict[Any, Any] = {}
        self._unnamed: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._composites: list[CompositeParts] = []
        self._values: list[tuple[Tensor, str]] = []
        self.add_root(root)

    def add_root(self, root: nn.Module) -> None:
        self._follow(root, "")

    def tensors(self) -> list[Tensor]:
        return [x for x in itertools.chain.from_iterable(self._tensor_views) if x is not None]

    def containers(self) -> list[Any]:
        """Returns the containers whose items are guarded, objects' dicts of attributes among them."""
        return [*self._containers.values(), *(each for parts in self._composites for each in parts.dicts())]

    def reads(self) -> Iterator[tuple[Any, ...]]:
        """Yields (function, *arguments, result) for each guarded value that lies in none of the containers."""
        for read, (columns, values) in self._reads.items():
            yield from zip(itertools.repeat(read), *columns, values)

    def depends_on_values(self) -> bool:
        """Returns whether another tensor of the same shape and dtype could not take the place of one that it holds."""
        return bool(self._values) or _is_held_by in self._reads

    def holds(self) -> bool:
        return self.holds_on_host() and self.values_hold()

    def values_hold(self) -> bool:
        """Checks what `add_values` guards, which waits for the device."""
        return all(_values_of(x) == known for x, known in self._values)

    def holds_on_host(self) -> bool:
        if list(map(len, self._sized)) != self._lengths or list(map(type, self._objects)) != self._types:
            return False
        if any(self._empty) or not self._items_hold():
            return False
        if not are_same(list(itertools.chain.from_iterable(self._sequences)), self._elements):
            return False
        tensors, first_index = self.tensors(), dict[int, int]().setdefault
        attribute_counts = list(map(len, map(vars, tensors)))
        with no_subclass_functions():  # a quantised weight would run Python for each read
            metadata = list(map(METADATA, tensors))
        if metadata != self._metadata or attribute_counts != self._attribute_counts:
            return False
        return list(map(first_index, map(id, tensors), itertools.count())) == self._ties and self.reads_hold()

    def reads_hold(self) -> bool:
        for read, (columns, values) in self._reads.items():
            if not (all(map(operator.is_, map(read, *columns), values)) or are_same([*map(read, *columns)], values)):
                return False
        return True

    def is_obsolete(self) -> bool:
        """Returns whether the guard keeps alive a module that the model has dropped."""
        children = itertools.chain.from_iterable(vars(module)["_modules"].values() for module in self.modules)
        return not {self.root, *children}.issuperset(self.modules)

    def add_code(self, code: types.CodeType, scope: dict[str, Any]) -> set[str]:
        """Guards what the code may read, before it runs. Returns the names that it uses."""
        names = {code.co_name, *code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
        for space, name in bindings_of(code, scope):
            self.add_binding(space, name)
        new, self.names = names - self.names, self.names | names
        for name in new:
            for add in self._unnamed.pop(name, ()):
                add()
        return names

    def add_binding(self, space: dict[str, Any], name: str) -> None:
        if not self._is_new((id(space), name, "binding"), space):
            return
        self._add_read(dict.get, space, name, _MISSING)
        # `bindings_of` finds what code names of an installed module. One of the user's may be passed around.
        if not (isinstance(value := space.get(name), types.ModuleType) and is_installed(value)):
            self._follow(value, name)

    def add_reader(self, read: Callable[[], Any]) -> Any:
        """Guards what a function returns, and returns that."""
        return self._add_read(operator.call, read) if self._is_new((read, "reader"), read) else read()

    def add_values(self, owner: Any, name: str) -> None:
        """Guards the values of a small tensor, from which a replay has made numbers or tables."""
        if self._is_new((id(owner), name, "values"), owner):
            x = self._add_read(getattr, owner, name, None)
            self._values.append((x, _values_of(x)))

    def add_cached(self, x: Tensor) -> bool:
        """Guards a tensor that one of `caches` holds, for as long as it does. Returns whether one does."""
        for cache in self.caches.values():
            for result in _held_by(cache):
                if any(part is x for part in (result if type(result) is tuple else [result])):
                    self._add_read(_is_held_by, cache, result)
                    self._add_tensors((x,))
                    return True
        return False

    def _add_read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        columns, values = self._reads.setdefault(read, ([[] for _ in arguments], []))
        for column, argument in zip(columns, arguments, strict=True):
            column.append(argument)
        values.append(read(*arguments))
        return values[-1]

    def _items_hold(self) -> bool:
        """Returns whether the containers' items are unchanged. A dict that kept its version need not be read."""
        versions = list(map(dict_version, self._dicts))
        for at in itertools.compress(itertools.count(), map(operator.ne, versions, self._versions)):
            read, known = self._items[at]
            try:
                replaced = [pair for pair in zip(read(), known, strict=False) if pair[0] is not pair[1]]
            except KeyError:  # an attribute has gone, and another has come
                return False
            if not all(itertools.starmap(is_same, replaced)):
                return False
            if not replaced and self._dicts[at] is not _UNVERSIONED:  # an equal list could yet be edited in place
                self._versions[at] = versions[at]
        return True

    def _is_new(self, key: Any, kept: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = kept  # so that its id is not reused
        return is_new

    def _when_named(self, name: str, add: Callable[[], None]) -> None:
        add() if name in self.names else self._unnamed[name].append(add)

    def _follow(self, value: Any, name: str) -> None:
        value = target_of(value)
        if isinstance(value, IMMUTABLE) or _is_constant_enum(value) or not self._is_new((id(value), name), value):
            return
        if isinstance(value, Tensor):
            self._add_tensors((value,))
        elif isinstance(value, type):
            self._add_class(value) if _is_transparent(value) else self._add_builtin(value, name)
        elif isinstance(value, types.BuiltinFunctionType):
            self._add_builtin(value, name)
        elif isinstance(value, types.ModuleType):
            for key in list(vars(value)):
                self._when_named(key, functools.partial(self.add_binding, vars(value), key))
        elif type(value) is torch.autocast:  # whose other attributes keep the modes to go back to
            self._add_read(_AUTOCAST_SETTINGS, value)
        elif isinstance(value, contextvars.ContextVar):
            self.opaque[name] = value
            self.add_reader(lambda: _summary(value.get(None)))
        elif type(value) is _LRU_CACHE and is_library(function := value.__wrapped__) and hasattr(function, "__code__"):
            self.opaque[name] = self.caches[id(function.__code__)] = value
        elif (parts := self._parts_of_callable(value)) is not None:
            for part in parts:
                self._follow(part, name)
        elif not _is_transparent(type(value)):
            self.opaque[name] = value
        elif isinstance(value, nn.Module) or not type(value).__module__.startswith("megawatt."):
            self._add_object(value, name)

    def _add_builtin(self, value: Any, name: str) -> None:
        module_name, owner = str(value.__module__), None if value is super else getattr(value, "__self__", None)
        if not isinstance(owner, types.ModuleType | type | None) and not module_name.startswith("torch"):
            self._follow(owner, name)  # a method, as pure as its object is
        elif module_name.partition(".")[0] == "torch":
            if value.__name__.startswith(("set_", "_set", "_cuda", "Generator")):
                self.opaque[name] = value
        elif value.__name__ in _IMPURE_BUILTINS if module_name == "builtins" else module_name not in _PURE_MODULES:
            self.opaque[name] = value

    def _parts_of_callable(self, value: Any) -> Iterable[Any] | None:
        if isinstance(value, types.FunctionType):
            cells = value.__closure__ or ()
            if self._is_new(value, value):
                self._add_read(_CODE, value)
                self._add_read(_DEFAULTS, value)
                for cell in cells:
                    self._add_read(cell_contents, cell)
            self.codes.update(map(id, with_inner_code(value.__code__)))
            for variable, cell in zip(value.__code__.co_freevars, cells, strict=True):
                self._follow(cell_contents(cell), variable)
            self._add_attributes(vars(value))
            return value.__defaults__, value.__kwdefaults__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        return None

    def _add_object(self, value: Any, name: str) -> None:
        if isinstance(value, OpOverloadPacket):
            # It stores an overload at its first use, and PyTorch would crash if `unchanging` took that away again.
            for overload in value.overloads():
                getattr(value, overload)
        if isinstance(value, dict | list | set | deque):
            self._add_container(value)
        if isinstance(value, dict | list | set | deque | tuple | frozenset):
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(item, name)
        if type(value) not in _TRANSPARENT or type(value) is types.SimpleNamespace:
            self._add_class(type(value))
            if hasattr(value, "__dict__") and id(vars(value)) not in self._containers:
                self._objects.append(value)
                self._types.append(type(value))
                self._add_module(value) if isinstance(value, nn.Module) else self._add_attributes(vars(value))
            if isinstance(value, UserDict | UserList | ChainMap):  # whose code the monitor does not look into
                self._follow(value.maps if isinstance(value, ChainMap) else value.data, name)

    def _add_module(self, module: nn.Module) -> None:
        own = vars(module)
        composites = {name: found for name, x in own["_parameters"].items() if (found := composite_of(type(x)))}
        # A layer may keep a second reference to its weight's state.
        nested = [name for composite in composites.values() for name in composite.nested]
        # A view of a parameter may be exchanged too. FSDP1 sets each weight to a new one in every call.
        views = [name for name, x in own.items() if type(x) is Tensor and isinstance(base_of(x), nn.Parameter)]
        self._add_attributes(own, ("_parameters", "_buffers", *HOOKS, *nested, *views))
        self._add_tensors(_Attributes(own, views)) if views else None
        # No forward reads the attributes of FSDP1's flat parameter, which change in every step.
        closed = [x for name, x in own["_parameters"].items() if name in composites or name == FLAT_PARAMETER]
        for tensors in (own["_parameters"], own["_buffers"]):
            self._add_container(tensors, functools.partial(list, tensors))
            self._add_tensors(tensors.values(), closed) if tensors else None
        for name, composite in composites.items():
            self._add_composite(CompositeParts(own["_parameters"], name, composite), composite.nested)
        self._add_hooks(own)

    def _add_hooks(self, own: dict[str, Any]) -> None:
        for name in HOOKS:  # what a hook holds is irrelevant, since a hooked part is not traced
            self._add_container(own[name])

    def _add_composite(self, parts: CompositeParts, nested: Sequence[str]) -> None:
        self._composites.append(parts)
        self._add_read(CompositeParts.settings, parts)
        self._add_tensors(parts)
        for name, value in (item for each in parts.dicts() for item in each.items()):
            if name not in nested and not isinstance(value, (Tensor, *IMMUTABLE)):
                self._when_named(name, functools.partial(self._follow, value, name))

    def _add_attributes(self, attributes: dict[str, Any], unfollowed: Iterable[str] = ()) -> None:
        # A hook may leave each call's activations on its module, so tensors are held only once some code names them.
        guarded = {name: value for name, value in attributes.items() if name not in self._ignored}
        tensors = [name for name, value in guarded.items() if _holds_tensors(value)]
        names = [name for name in guarded if name not in _BOOKKEEPING and name not in tensors]
        self._add_container(attributes, lambda: [*map(attributes.__getitem__, names), *(attributes if tensors else ())])
        for name, value in guarded.items():
            if name in unfollowed:
                continue
            if name in tensors:
                self._when_named(name, functools.partial(self.add_binding, attributes, name))
            elif not isinstance(value, IMMUTABLE) and not is_library_hook(value):
                self._when_named(name, functools.partial(self._follow, value, name))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in _TRANSPARENT and self._is_new(base, base):
                self._sized.append(_vars_of(base))
                self._lengths.append(len(vars(base)))
                for name in list(vars(base)):
                    self._when_named(name, functools.partial(self._add_class_attribute, base, name))

    def _add_class_attribute(self, kind: type, name: str) -> None:
        self._add_read(dict.get, _vars_of(kind), name, _MISSING)
        self.class_attributes.append((kind, name, vars(kind).get(name)))
        self._follow(vars(kind).get(name), name)

    def _add_container(self, container: Any, read: Callable[[], Sequence[Any]] | None = None) -> None:
        if id(container) in self._containers:
            return
        self._containers[id(container)] = container
        if self.on_new_container is not None:
            self.on_new_container(container)
        if not container:
            self._empty.append(container)
        else:
            self._sized.append(container)
            self._lengths.append(len(container))
            if type(container) in (list, set):
                self._sequences.append(container)
                self._elements += container
                return
            read = read or functools.partial(contents_of, container)
            self._dicts.append(container if type(container) is dict else _UNVERSIONED)
            self._versions.append(dict_version(container) if type(container) is dict else None)
            self._items.append((read, read()))

    def _add_tensors(self, view: Iterable[Any], closed: Sequence[Tensor] = ()) -> None:
        self._tensor_views.append(view)
        first = len(self._metadata)
        for x in view:
            if x is not None:
                self._ties.append(self._first_indices.setdefault(id(x), len(self._metadata)))
                with no_subclass_functions():  # as `holds` reads it
                    self._metadata.append(METADATA(x))
                self._attribute_counts.append(len(vars(x)))
        for index, x in enumerate((x for x in view if x is not None), first):
            for name in () if id(x) in map(id, closed) else vars(x):
                self._when_named(name, functools.partial(self._add_attributes_of_tensor, index))

    def _add_attributes_of_tensor(self, index: int) -> None:
        self.add_reader(lambda: self.tensors()[index])
        self._add_attributes(vars(self.tensors()[index]))


def _is_constant_enum(value: Any) -> bool:
    members: Any = value.__members__.values() if isinstance(value, enum.EnumType) else ()
    return bool(members) and all(isinstance(member.value, IMMUTABLE) for member in members)


def _vars_of(kind: type) -> Any:
    """Returns the dict behind the class's mapping proxy, which is several times as cheap to read."""
    return gc.get_referents(vars(kind))[0]


def _is_transparent(kind: type) -> bool:
    """Returns whether all of an instance's state lies in its items and its `__dict__`."""
    bases = [vars(base) for base in kind.__mro__ if base not in _TRANSPARENT]
    hides = any(isinstance(base.get("__new__"), types.BuiltinFunctionType) or base.get("__slots__") for base in bases)
    return not hides and (kind.__dictoffset__ != 0 or issubclass(kind, _TRANSPARENT[1:]) or kind is object)


def _held_by(cache: Any) -> list[Any]:
    """Returns what an `lru_cache` refers to, its results among them. One without a bound has those in a dict."""
    referents = gc.get_referents(cache)
    return [*referents, *(value for each in referents if type(each) is dict for value in each.values())]


def _is_held_by(cache: Any, result: Any) -> bool:
    return id(result) in map(id, _held_by(cache))


def _values_of(x: Tensor) -> str:
    with no_torch_functions(), no_dispatch_modes():
        return repr(x.tolist())


def _holds_tensors(value: Any) -> bool:
    return isinstance(value[0] if type(value) in (tuple, list) and value else value, Tensor)


def _summary(value: Any) -> Any:
    """Reduces a context variable's mapping to its keys, since each call may set a new one to collect outputs in."""
    return sys.intern(repr(sorted(map(str, value)))) if isinstance(value, Mapping) else value


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not assigned
        return None
