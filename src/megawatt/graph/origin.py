"""Tells whose code a function is. A replay may skip a library's, and the user's only if it is proved pure."""

import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

Origin = Literal["megawatt", "library", "python", "user"]

LIBRARIES = frozenset({
    "accelerate", "bitsandbytes", "compressed_tensors", "diffusers", "peft", "torch", "torchao", "transformers", "trl",
    "kernels",  # whose decorators transformers puts on its layers
    "huggingface_hub",  # which validates the configs of transformers
})  # fmt: skip
_STORES = {"STORE_ATTR": "sets an attribute", "DELETE_ATTR": "deletes an attribute", "IMPORT_NAME": "imports a module"}
_REFLECTION = frozenset({"__dict__", "__getattr__", "__getattribute__", "__setattr__", "attrgetter", "methodcaller"})


def origin_of(code: types.CodeType, scope: Mapping[str, Any]) -> Origin:
    """Returns whose code this is. To count as a library's, it must have both the library's globals and its file."""
    module = str(scope.get("__name__"))
    package, file = module.partition(".")[0], code.co_filename
    if package == "megawatt" and not module.startswith("megawatt.harness"):  # whose models stand for a user's
        return "megawatt"
    if package in LIBRARIES:
        is_generated = file.startswith("<") and code.co_name.startswith("__")  # as a dataclass's methods are
        return "library" if is_generated or file.startswith(tuple(sys.modules[package].__path__)) else "user"
    return "python" if package in sys.stdlib_module_names or module.startswith("namedtuple_") else "user"


def is_installed(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] in LIBRARIES | sys.stdlib_module_names | {"megawatt", "numpy"}


def is_library(function: Any) -> bool:
    """Returns whether a function, and all that it wraps, is a library's."""
    function = getattr(function, "__func__", function)
    if isinstance(function, types.BuiltinFunctionType):
        return True
    if not isinstance(function, types.FunctionType) or origin_of(function.__code__, function.__globals__) == "user":
        return False
    return not hasattr(function, "__wrapped__") or is_library(function.__wrapped__)


def is_library_hook(value: Any) -> bool:
    """Returns whether this is a hook of accelerate, or the forward that it or diffusers gives a hooked module.

    No trace passes through one: it lies within the hook, or calls the hooked module on every replay.
    """
    if type(value) is functools.partial:
        return getattr(value.func, "__module__", None) in ("accelerate.hooks", "diffusers.hooks.hooks")
    return type(value).__module__ == "accelerate.hooks"


def is_hook_registry(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("diffusers.hooks.hooks", "HookRegistry")


def is_users(function: Any) -> bool:
    """Returns whether calling `function` runs the user's code first, as a wrapper, a partial or a mock does."""
    if isinstance(function, types.FunctionType):
        return origin_of(function.__code__, function.__globals__) == "user"
    return isinstance(function, functools.partial) or not is_installed(sys.modules[type(function).__module__])


def forwards_of(kind: type) -> Iterator[Any]:
    """Yields the undecorated `forward` of a class and of each base that defines one, nearest first."""
    return (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base))


def closure_of(function: Any) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields the code, and that of every function and lambda defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner_code(constant)


def why_impure(code: types.CodeType, is_trusted: bool) -> tuple[str, str] | None:
    """Returns what the bytecode does that a guard cannot see or undo, and the name that it does it to.

    Trusted code may set attributes. Any may assign to those of `self`, where the guard finds whether that changed one.
    """
    for earlier, instruction in itertools.pairwise(dis.get_instructions(code)):
        name, target = instruction.opname, instruction.argval
        if name == "STORE_ATTR" and _loads_self(earlier, code):
            continue
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL") or (name == "STORE_DEREF" and target in code.co_freevars):
            return f"assigns to {target}", target
        if (name, target) == ("LOAD_GLOBAL", "type") and not is_trusted:  # which would tell a dynamic size from an int
            return "uses type", target
        if name in _STORES and not is_trusted:
            return f"{_STORES[name]} ({target})", target
    reflection = None if is_trusted else next(iter(_REFLECTION.intersection(code.co_names)), None)
    return None if reflection is None else (f"uses {reflection}", reflection)


def _loads_self(instruction: dis.Instruction, code: types.CodeType) -> bool:
    loaded = instruction.argval[-1] if type(instruction.argval) is tuple else instruction.argval  # of a fused pair
    is_rebound = any(x.opname == "STORE_FAST" and x.argval == "self" for x in dis.get_instructions(code))
    is_load = instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return is_load and (loaded,) == code.co_varnames[:1] == ("self",) and not is_rebound


def names_its_attributes(code: types.CodeType) -> bool:
    """Returns whether each use of `getattr` is a call with a literal name, which the guard follows as any other."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "PRECALL", "EXTENDED_ARG")]
    for at in (at for at, step in enumerate(steps) if step.argval == "getattr"):
        rest = list(itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", steps[at + 2 :]))
        name, *others = [*itertools.takewhile(lambda step: step.opname != "CALL", rest)] or [steps[at]]
        is_literal = name.opname == "LOAD_CONST" and type(name.argval) is str and name.argval not in _REFLECTION
        if not (is_literal and all(step.opname.startswith("LOAD_") for step in (*steps[at + 1 : at + 2], *others))):
            return False
    return True


def bindings_of(code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the globals and builtins that the code may name, and the attributes of Python modules among them."""
    builtins = scope.get("__builtins__", {})
    builtins = builtins if isinstance(builtins, dict) else vars(builtins)
    pending, seen = [scope], {id(scope)}
    for names in pending:
        for name in code.co_names:
            if name in names:
                yield names, name
                if isinstance(value := names[name], types.ModuleType) and id(vars(value)) not in seen:
                    seen.add(id(vars(value)))
                    pending.append(vars(value))
            elif names is scope and name in builtins:
                yield from ((scope, name), (builtins, name))


class Stock:
    """A library's function that our kernels replace without tracing it, and that must therefore not be rebound."""

    def __init__(self, name: str, read: Callable[[], Any]) -> None:
        self._name, self._read = name, read
        self._checked: tuple[list[Callable[[], Any]], list[Any], str | None] = [read], [self], None

    @classmethod
    def of(cls, owner: Any, name: str) -> "Stock":
        return cls(name, functools.partial(getattr, owner, name, None))

    def why_rebound(self) -> str | None:
        """Returns the reason if the function, or one that it names, is no longer the library's own; else None."""
        readers, known, reason = self._checked
        if not all(map(operator.is_, map(operator.call, readers), known)):
            readers = [self._read]
            rebound = self._first_rebound(self._name, self._read(), readers, set())
            reason = rebound and f"{rebound} has been rebound"
            self._checked = readers, [read() for read in readers], reason
        return reason

    def _first_rebound(self, name: str, value: Any, readers: list[Callable[[], Any]], seen: set[Any]) -> str | None:
        if not is_library(value) or name.strip("_") not in value.__name__:
            return name
        while hasattr(value, "__wrapped__"):
            value = value.__wrapped__
        if not isinstance(value, types.FunctionType) or value in seen:
            return None
        seen.add(value)
        for names, key in bindings_of(value.__code__, value.__globals__):
            named = names.get(key)
            if callable(named) and not isinstance(named, type) and names.get("__name__") != "builtins":
                readers.append(functools.partial(names.get, key))
                # Functions of other files are checked, but not what they name in turn.
                visited = seen if getattr(named, "__globals__", None) is value.__globals__ else seen | {named}
                if (rebound := self._first_rebound(key, named, readers, visited)) is not None:
                    return rebound
        return None
