"""Finds the line of a model's code that made a call, or that stopped a trace."""

import dis
import os
import traceback
import types
from collections.abc import Iterable

from megawatt.graph.origin import origin_of

_WRITES = ("STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR")
_MUTATORS = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update"})


def calling_line(frame: types.FrameType | None) -> str:
    """Returns the innermost line on the stack that is neither PyTorch's nor ours."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "megawatt") or (package == "megawatt" and _is_users(frame)):
            return line_of(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return ""


def raising_line(error: BaseException) -> str:
    """Returns the innermost line of the user's code that an error has passed through."""
    lines = [line_of(frame.f_code, n) for frame, n in traceback.walk_tb(error.__traceback__) if _is_users(frame)]
    return lines[-1] if lines else ""


def line_naming(code: types.CodeType, name: str) -> str:
    named = (step for step in dis.get_instructions(code) if step.argval == name)
    return _line_at(code, next(named, None))


def line_changing_state(codes: Iterable[types.CodeType]) -> str:
    """Returns the first line that looks as if it changed an attribute or a container."""
    for code in codes:
        for step in dis.get_instructions(code):
            if step.opname in _WRITES or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _MUTATORS):
                return _line_at(code, step)
    return ""


def line_of(code: types.CodeType, number: int | None) -> str:
    return f"{os.path.basename(code.co_filename)}:{number or code.co_firstlineno}"


def _line_at(code: types.CodeType, step: dis.Instruction | None) -> str:
    return line_of(code, step.positions.lineno if step and step.positions else None)


def _is_users(frame: types.FrameType) -> bool:
    return origin_of(frame.f_code, frame.f_globals) == "user"
