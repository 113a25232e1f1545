"""The compatibility promise. A line of public.txt may gain optional parameters, and never change otherwise."""

import argparse
import dataclasses
import inspect
from pathlib import Path

import megawatt
from megawatt import cli

SNAPSHOT = Path(__file__).with_name("public.txt")


def signature(function):
    own = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in own.parameters.values()]
    named = [each.replace(default=each.default.__name__) if inspect.isfunction(each.default) else each for each in bare]
    return str(inspect.Signature(named))


def names():
    for module in (megawatt, megawatt.ops, megawatt.nn, megawatt.compat, megawatt.extend):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_record = dataclasses.is_dataclass(value)  # which only megawatt makes
            has_no_call = (
                inspect.ismodule(value) or is_record or (inspect.isclass(value) and issubclass(value, Exception))
            )
            yield path if has_no_call else path + signature(value)
            yield from (f"{path}.{field.name}" for field in (dataclasses.fields(value) if is_record else ()))
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                if (member == "__call__" or not member.startswith("_")) and inspect.isroutine(getattr(value, member)):
                    yield f"{path}.{member}{signature(getattr(value, member))}"
                elif isinstance(method, property):
                    yield f"{path}.{member}"


def flags():
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield f"megawatt {name}"
        for each in (each for each in command._actions if each.dest != "help"):
            flag = "/".join(each.option_strings) or each.dest
            yield f"megawatt {name} {flag} takes {each.nargs}, default {each.default!r}"


def test_the_public_surface_is_the_snapshot():
    released = SNAPSHOT.read_text(encoding="utf-8").splitlines()
    assert [*names(), *flags()] == released, "after adding a name or a flag, run `python tests/test_public.py`"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in (*names(), *flags())), encoding="utf-8")
