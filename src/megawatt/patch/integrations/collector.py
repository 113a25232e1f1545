"""The outputs that transformers collects through hooks. Of those, a replay supplies the router logits itself."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.graph.origin import origin_of
from megawatt.runtime.modes import checkpoint_choices

ROUTER_LOGITS = "router_logits"
_MODULE = "transformers.utils.output_capturing"


class WithRouterLogits(NamedTuple):
    """The result of a trace within which hooks collected router logits."""

    output: Any
    logits: list[Tensor]


def collected_outputs() -> str:
    """Returns the names of the outputs, such as attentions, that transformers is collecting right now."""
    return sys.intern(" ".join(_lists() or ()))


def name_collected_by(hook: Any) -> str | None:
    """Returns the output that one of transformers' hooks collects, and None for any other hook."""
    if getattr(hook, "__module__", None) != _MODULE:
        return None
    name: str = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
    return name


def is_skippable(hook: Any) -> bool:
    """Returns whether a hook is one of transformers' that collects router logits, or nothing at present."""
    name = name_collected_by(hook)
    return name is not None and (name == ROUTER_LOGITS or name not in (_lists() or ()))


def add_router_logits(logits: Iterable[Tensor]) -> None:
    _router_logits().extend(logits)


@contextlib.contextmanager
def intercepting() -> Iterator[list[Tensor]]:
    """Yields a list that, on exit, holds the router logits collected within. The collector does not keep them."""
    collected, found = _router_logits(), list[Tensor]()
    count = len(collected)
    try:
        yield found
    finally:
        found += collected[count:]
        del collected[count:]


def returning_router_logits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function to trace, which has the router logits as further results and leaves the collector alone."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with intercepting() as logits:
            output = function(*args, **kwargs)
        return WithRouterLogits(output, logits) if logits else output

    return run if ROUTER_LOGITS in (_lists() or ()) else function


@contextlib.contextmanager
def as_in_the_forward(owner: Hashable) -> Iterator[None]:
    """Gives a checkpoint's recomputation a collector like its forward's, so that it finds the same trace."""
    lists, (taken, _) = _lists(), checkpoint_choices()
    names = None if taken is None else taken.setdefault((owner, _MODULE), None if lists is None else tuple(lists))
    if lists is not None or names is None:
        yield
        return
    variable = sys.modules[_MODULE]._active_collector
    token = variable.set({name: [] for name in names})
    try:
        yield
    finally:
        variable.reset(token)


def mask_of_the_auxiliary_loss() -> Tensor | None:
    """Returns the attention mask of transformers' load-balancing loss, if that loss called the op that is running.

    It multiplies all that it derives from a token's logits by that mask.
    """
    frame: Any = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("torch.", "megawatt.")):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "load_balancing_loss_func":
        return None
    return frame.f_locals.get("attention_mask") if origin_of(frame.f_code, frame.f_globals) == "library" else None


def _router_logits() -> list[Tensor]:
    return (_lists() or {}).get(ROUTER_LOGITS, [])


def _lists() -> dict[str, list[Tensor]] | None:
    capturing = sys.modules.get(_MODULE)
    return None if capturing is None else capturing._active_collector.get()
