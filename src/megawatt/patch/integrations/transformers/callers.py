"""Tells from a model's callers whether anything but its loss can outlive the call.

Padding that was skipped can be computed only while the weights are unchanged, and an edit through `.data` or by a fused
optimizer leaves no trace. So it is skipped only where no code can read it later.
"""

import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from megawatt.graph.origin import origin_of
from megawatt.patch.integrations.trainers import TRL_FUSED_FORWARD

Kept = Literal["logprobs", "loss", "all"]

_READERS_OF_LOCALS = frozenset({"eval", "exec", "locals", "vars"})


def what_is_kept() -> Kept:
    """Returns what the callers of the running forward keep: the results of TRL's head, the loss, or possibly all."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_qualname
        if origin_of(frame.f_code, frame.f_globals) == "user":
            if (kept := _kept_after(frame.f_code, frame.f_lasti)) is not None:
                return kept
        elif name == TRL_FUSED_FORWARD and frame.f_locals.get("fused_lm_head") is True:
            return "logprobs"
        elif name == "Trainer.compute_loss":
            return "loss" if frame.f_locals.get("return_outputs") is False else "all"
        elif name == "Module._call_impl.<locals>.inner" and frame.f_locals["self"]._forward_hooks:
            break
        frame = frame.f_back
    return "all"


class _Instruction(NamedTuple):
    offset: int
    name: str
    argument: Any


@functools.lru_cache(256)
def _kept_after(code: types.CodeType, offset: int) -> Kept | None:
    """Returns what the code keeps of the result of its call at `offset`, or None if it only returns that result."""
    instructions = list(_instructions_of(code))
    following = [each for each in instructions if each.offset > offset]
    uses = [following]
    if following[0].name == "RETURN_VALUE":
        return None
    if following[0].name == "STORE_FAST" and _READERS_OF_LOCALS.isdisjoint(code.co_names):
        load = "LOAD_FAST", following[0].argument
        uses = [instructions[at + 1 :] for at, each in enumerate(instructions) if each[1:] == load]
    return "loss" if all(map(_takes_the_loss, uses)) else "all"


def _takes_the_loss(instructions: Sequence[_Instruction]) -> bool:
    first, *others = (each[1:] for each in itertools.islice(instructions, 2))
    operation, name = first
    is_lookup = operation == "LOAD_ATTR" or (operation == "LOAD_CONST" and others[0][0] == "BINARY_SUBSCR")
    return is_lookup and name in ("loss", "aux_loss")


def _instructions_of(code: types.CodeType) -> Iterator[_Instruction]:
    """Yields the instructions as Python 3.11 spells them. Later versions join and rename some."""
    for each in dis.get_instructions(code):
        if names := re.findall("LOAD_FAST|STORE_FAST", each.opname):
            variables = each.argval if len(names) > 1 else [each.argval]
            yield from map(_Instruction, itertools.repeat(each.offset), names, variables)
        elif each.opname != "EXTENDED_ARG":
            yield _Instruction(each.offset, "BINARY_SUBSCR" if each.argrepr == "[]" else each.opname, each.argval)
