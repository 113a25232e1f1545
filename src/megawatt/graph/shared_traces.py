"""Lets modules that differ only in their weights' values, as a Transformer's blocks do, share each new trace."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from megawatt.graph.call import Call
from megawatt.graph.guard import Guard
from megawatt.graph.outline import Outline
from megawatt.graph.sizes import Sizes
from megawatt.graph.traces import TraceEntry, Traces
from megawatt.runtime.bounded import newest


class _Group(weakref.WeakSet[Traces]):
    """The caches that have a guard of one outline, and by call key the results that they share."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[Hashable, Any] = {}


class _Membership(NamedTuple):
    group: _Group
    outline: Outline  # which keeps the ids in the group's key valid


class Family:
    """The modules of one model that may share traces. A copy of the model begins with none."""

    def __init__(self) -> None:
        self.groups = weakref.WeakValueDictionary[Hashable, _Group]()

    def __reduce__(self) -> Any:
        return Family, ()


class SharedTraces(Traces):
    """A cache of traces with fixed sizes, which on a miss takes one that another module of its `family` has made.

    A module must have been traced itself once, for any shape, since that is how it gets a guard. `for_others`
    returns a trace's result in a form that any such module may run, or None if it belongs to its own.
    `settings` is all that a result depends on besides the call and the guard.
    """

    def __init__(
        self, module: nn.Module, max_keys: int, family: Family, settings: Hashable, for_others: Callable[[Any], Any]
    ) -> None:
        super().__init__(module, max_keys)
        self._groups, self._settings, self._for_others = family.groups, settings, for_others
        self._memberships: dict[Guard, _Membership] = {}

    def _after_a_miss(self, key: Hashable, call: Call, make: Callable[[Guard, Sizes], Any], cost: float) -> TraceEntry:
        for guard, (group, _) in self._memberships.items():
            if (result := group.results.get(key)) is not None and guard.holds():
                self._put_first(key, entry := TraceEntry(guard, (), result))
                return entry
        sharers = max((len(group) for group, _ in self._memberships.values()), default=1)
        entry = super()._after_a_miss(key, call, make, cost / sharers)
        if type(entry.result) is not str and not entry.guard.depends_on_values():
            self._share(key, entry)
        return entry

    def _share(self, key: Hashable, entry: TraceEntry) -> None:
        outline = Outline(entry.guard)
        group = self._groups.setdefault((self._settings, outline.key), _Group())
        if (result := group.results.get(key) or self._for_others(entry.result)) is not None:
            group.add(self)
            group.results = newest(group.results | {key: result}, self._max_keys)
            self._memberships = self._memberships | {entry.guard: _Membership(group, outline)}

    def _put_first(self, key: Hashable, entry: TraceEntry) -> None:
        super()._put_first(key, entry)
        guards = {each.guard for found in self.entries.values() for each in found}
        self._memberships = {guard: each for guard, each in self._memberships.items() if guard in guards}
