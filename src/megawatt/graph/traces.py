"""The cache of a module's traces, each under its guard, and the budget that limits retracing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import nn

from megawatt.graph.call import Call
from megawatt.graph.guard import Guard
from megawatt.graph.sizes import Condition, Sizes
from megawatt.graph.undo import CHANGES_STATE
from megawatt.runtime.bounded import newest
from megawatt.runtime.modes import checkpoint_choices, checkpointing, in_backward
from megawatt.runtime.private import no_dispatch_modes
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.static_graph import gc_disabled

# A trace costs about 16 calls, so a caller who never repeats one must not pay that each time.
_MAX_CREDIT, _EARNED_BY_HIT, _EARNED_BY_MISS = 16, 1 / 16, 1 / 512
_COST_OF_A_CHANGE = 4  # to a layer of a language model, whose calls are short
CHANGES_TOO_OFTEN = "its shapes or its settings change too often"


class TraceEntry(NamedTuple):
    guard: Guard
    conditions: Sequence[Condition]
    result: Any  # what `make` returned, or as a string the reason that it was refused


class Traces:
    """A cache of traces by call key. A key may have several guards, as with an adapter on and off."""

    def __init__(self, module: nn.Module, max_keys: int, max_guards: int = 4) -> None:
        self.module, self._max_keys, self._max_guards = module, max_keys, max_guards
        self.entries: dict[Hashable, list[TraceEntry]] = {}  # the latest key last, and its latest entry first
        self._credit, self._has_credit, self._has_changed_state = float(_MAX_CREDIT), True, False

    def get(self, key: Hashable, call: Call, make: Callable[[Guard, Sizes], Any]) -> TraceEntry:
        """Returns the entry for a call, which `make` makes if none holds. Raises Refusal if there is nothing to run."""
        taken, recomputes = checkpoint_choices()
        entry = self._entry_for(key, call, make)
        if taken is not None:  # a hook may have come or gone since the forward
            before = taken.setdefault((self, key), entry)
            entry = before if recomputes and str in (type(before.result), type(entry.result)) else entry
        if type(entry.result) is str:
            raise Refusal(entry.result)
        return entry

    def _entry_for(self, key: Hashable, call: Call, make: Callable[[Guard, Sizes], Any]) -> TraceEntry:
        entries = self.entries.get(key, [])
        for entry in entries:
            if all(condition.holds(call.sizes) for condition in entry.conditions) and entry.guard.holds():
                self.count_hit()
                if entry is not entries[0]:
                    self._put_first(key, entry)
                return entry
        return self._after_a_miss(key, call, make, _COST_OF_A_CHANGE if entries and call.dynamic else 1)

    def _after_a_miss(self, key: Hashable, call: Call, make: Callable[[Guard, Sizes], Any], cost: float) -> TraceEntry:
        if not self.spend(cost):
            return TraceEntry(None, (), CHANGES_TOO_OFTEN)  # type: ignore[arg-type]
        return self._add(key, call, make)

    def count_hit(self) -> None:
        self._credit = min(self._credit + _EARNED_BY_HIT, _MAX_CREDIT)

    def spend(self, cost: float = 1) -> bool:
        """Spends credit on one more trace or graph, and returns whether there was any."""
        if not in_backward():  # another library's checkpoint must also recompute on its forward's path
            self._credit += _EARNED_BY_MISS
            self._has_credit = self._credit >= 1
        self._credit = max(self._credit - cost * self._has_credit, 0)
        return self._has_credit

    def _add(self, key: Hashable, call: Call, make: Callable[[Guard, Sizes], Any]) -> TraceEntry:
        # The trace is no part of the call. Its many new objects would have the collector walk the heap several times.
        with no_dispatch_modes(), gc_disabled():
            guard, sizes = Guard(self.module), Sizes(call.sizes)
            try:
                result = make(guard, sizes)
            except Refusal as refusal:
                result = str(refusal)
        if result == CHANGES_STATE:
            # The first time, it may only have filled a cache. Later, what it changes must not void the refusal.
            is_first, self._has_changed_state, guard = not self._has_changed_state, True, Guard(self.module)
            if is_first and not checkpointing():
                return TraceEntry(guard, (), result)
        entry = TraceEntry(guard, list(sizes.conditions), result)
        self._put_first(key, entry)
        return entry

    def _put_first(self, key: Hashable, entry: TraceEntry) -> None:
        """Makes an entry the first to be tried, and drops those that keep removed modules alive."""
        obsolete = set(filter(Guard.is_obsolete, {old.guard for found in self.entries.values() for old in found}))
        kept = {each: [old for old in found if old.guard not in obsolete] for each, found in self.entries.items()}
        kept[key] = [entry, *(other for other in kept.pop(key, ()) if other is not entry)][: self._max_guards]
        self.entries = newest({each: found for each, found in kept.items() if found}, self._max_keys)
