"""Reads from a language model's own forward what happens between its head and its loss."""

import inspect
import operator
from typing import NamedTuple

import torch
from torch import nn

from megawatt.patch.base import Mismatch
from megawatt.patch.logits import Shaping
from megawatt.patch.trace import Program, Ref, Step, trace

_LOSS = "_loss_function"


class LossForm(NamedTuple):
    before_loss: Shaping
    before_output: Shaping
    passes_options: bool  # whether shift_labels and ignore_index reach the loss


def loss_form(model: nn.Module, head_name: str) -> LossForm:
    parameters = inspect.signature(type(model).forward).parameters
    if "labels" not in parameters:
        raise Mismatch("its forward takes no labels")
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {"input_ids": ..., "labels": ..., "return_dict": True} | ({"shift_labels": ...} if takes_any else {})
    if "output_router_logits" in parameters:
        arguments["output_router_logits"] = False  # that loss is added afterwards, and does not use the logits
    program = trace(model, (), arguments, stubs=[_LOSS], absent=["router_logits"], lenient=True)

    head, loss = _only_call(program, head_name, "its head"), _only_call(program, _LOSS, "loss_function")
    given = dict(zip(("logits", "labels", "vocab_size"), program.steps[loss].args, strict=False))
    given |= program.steps[loss].kwargs
    shapings = _follow(program, head, loss)
    shift = given.get("shift_labels")
    if not _is_input(program, given.get("labels"), "labels") or not (
        shift is None or _is_input(program, shift, "shift_labels")
    ):
        raise Mismatch("it changes the labels before its loss")
    if "ignore_index" in given or len(program.steps[loss].args) > 3:
        raise Mismatch("it gives its loss options of its own")
    returned = program.output.get("logits") if isinstance(program.output, dict) else None
    if given.get("logits") not in shapings or returned not in shapings:
        raise Mismatch("its loss or its output does not get the head's logits")
    return LossForm(shapings[given["logits"]], shapings[returned], shift is not None)


def _only_call(program: Program, name: str, description: str) -> int:
    calls = [index for index, step in enumerate(program.steps) if step.kind == "child" and step.target == name]
    if len(calls) != 1:
        raise Mismatch(f"its forward calls {description} {len(calls)} times, not once")
    return calls[0]


def _is_input(program: Program, value: object, name: str) -> bool:
    while isinstance(value, Ref) and program.steps[value.index][:2] == ("method", "to"):
        value = program.steps[value.index].args[0]
    return isinstance(value, Ref) and program.steps[value.index][:2] == ("input", name)


def _follow(program: Program, head: int, loss: int) -> dict[object, Shaping]:
    """What each result that derives from the head's is, as a function of it."""
    # factor * x before a tanh; after one, outer * tanh(factor * x).
    forms: dict[int, tuple[float, float | None]] = {head: (1.0, None)}
    pending = [head]
    while pending:
        index = pending.pop()
        for user in program.users(index):
            step = program.steps[user]
            if user not in (-1, loss) and step[:2] not in (("attribute", "device"), ("attribute", "dtype")):
                forms[user] = _after(step, *forms[index])
                pending.append(user)
    return {
        Ref(index): Shaping(factor) if outer is None else Shaping(_tidy(factor * outer), outer)
        for index, (factor, outer) in forms.items()
        if outer is None or outer > 0
    }


def _after(step: Step, factor: float, outer: float | None) -> tuple[float, float | None]:
    numbers = [arg for arg in step.args if type(arg) in (int, float)]
    if step.is_function(operator.mul, operator.truediv) and len(numbers) == 1 and numbers[0]:
        times = numbers[0] if step.target is operator.mul else 1 / numbers[0]
        return (factor * times, None) if outer is None else (factor, outer * times)
    if outer is None and (step.is_function(torch.tanh) or step[:2] == ("method", "tanh")):
        return factor, 1.0
    if step.kind == "method" and (
        step.target in ("float", "contiguous") or step[1:3] == ("to", (step.args[0], torch.float32))
    ):
        return factor, outer
    raise Mismatch(f"its forward does more with the logits than scale and cap them ({step.name})")


def _tidy(scale: float) -> float:
    """1 / cap * cap is not always 1."""
    return 1.0 if abs(scale - 1) < 1e-12 else scale
