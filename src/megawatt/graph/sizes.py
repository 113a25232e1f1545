"""Dynamic sizes, which let one trace serve every batch size and length.

The traced call runs on small tensors in which each dynamic size is a prime of its own. The size of any axis then shows
which of them it is a product of. Python gets such a size as a `Size`, which notes each comparison as a condition.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from megawatt.runtime.private import pytree
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay import aten

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)
NEEDS_SIZES = "its forward depends on the batch size or the length in more than its shapes"


class PrimeCollision(BaseException):
    """Raised when a fixed number is a multiple of one of the primes, so the trace must restart with others."""


class SizeTerm(NamedTuple):
    factor: float
    sizes: tuple[int, ...] = ()  # by index

    def at(self, sizes: Sequence[int]) -> float:
        return self.factor * math.prod([sizes[index] for index in self.sizes])


class Condition(NamedTuple):
    compare: Callable[[Any, Any], bool]
    left: SizeTerm
    right: SizeTerm
    result: bool

    def holds(self, sizes: Sequence[int]) -> bool:
        return self.compare(self.left.at(sizes), self.right.at(sizes)) == self.result


class Sizes:
    def __init__(self, real: Sequence[int]) -> None:
        self.real, self.conditions = real, dict[Condition, None]()
        self.primes, self._fixed = list[int](), set[int]()

    def choose_primes(self, fixed: Iterable[int]) -> None:
        """Takes primes that divide none of the fixed numbers met so far."""
        self._fixed.update(fixed)
        self.primes = [prime for prime in _PRIMES if all(n % prime for n in self._fixed)][: len(self.real)]
        if len(self.primes) < len(self.real):
            raise Refusal("its arguments have too many different sizes")

    def check_fixed(self, number: int) -> None:
        if self.is_dynamic(number):
            self._fixed.add(number)
            raise PrimeCollision

    def term_of(self, size: int) -> SizeTerm:
        indices = []
        for index, prime in enumerate(self.primes):
            while size and size % prime == 0:
                size //= prime
                indices.append(index)
        return SizeTerm(size, tuple(indices))

    def is_dynamic(self, size: int) -> bool:
        return any(size % prime == 0 for prime in self.primes) and size != 0

    def wrap(self, size: int) -> Any:
        return Size(self, size) if self.is_dynamic(size) else size

    def check_op(self, op: Any, args: Sequence[Any], result: Any) -> None:
        """Refuses an op that makes a size which is no product of dynamic ones, and would pass for one."""
        results = aten.tensors_in(result)
        if aten.keeps_sizes(op) or not results:
            return
        if (first := next(iter(aten.tensors_in(args)), None)) is None:
            # A factory must make the very sizes that it is given, as arange(n) does and arange(1, n) does not.
            given = {n for n in pytree.tree_leaves(args) if type(n) is int and self.is_dynamic(n)}
            if given != set(filter(self.is_dynamic, results[0].shape)) or (
                given and aten.name_of(op).endswith("indices")
            ):
                raise Refusal(f"{NEEDS_SIZES} ({aten.name_of(op)})")
            return
        if aten.name_of(op) == "slice" and self._takes_a_prefix(*args):
            return
        before, after = (self.term_of(math.prod(filter(None, x.shape))).sizes for x in (first, results[0]))
        splits = aten.name_of(op) == "split" and self.is_dynamic(first.shape[args[2] if len(args) > 2 else 0])
        if splits or before != after:
            raise Refusal(f"{NEEDS_SIZES} ({aten.name_of(op)})")

    def _takes_a_prefix(self, x: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> bool:
        """Returns whether a slice takes a dynamic number of a table's first rows. `check_index` has its condition."""
        return not (start or self.is_dynamic(x.shape[axis])) and step == 1 and self.is_dynamic(end or 0)

    def check_index(self, x: Tensor, index: Any) -> None:
        """Refuses a slice of a dynamic axis, which may take all of it now and a part later.

        A fixed axis may be cut at a dynamic size, for as long as that fits.
        """
        parts = [part for part in (index if type(index) is tuple else (index,)) if part is not None]
        split = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        axes = [*enumerate(parts[:split]), *enumerate(parts[split + 1 :], split + 1 - len(parts))]
        for axis, part in axes:
            if type(part) is slice and self.is_dynamic(x.shape[axis]):
                is_whole = part.stop is None or (type(part.stop) is Size and part.stop.value == x.shape[axis])
                if not (is_whole and part.start in (None, 0) and part.step is None):
                    raise Refusal(f"{NEEDS_SIZES} (a slice)")
            elif type(part) is slice and Size in map(type, (part.start, part.stop, part.step)):
                is_prefix = type(part.stop) is Size and part.start in (None, 0) and part.step is None
                if not (is_prefix and 0 < part.stop.value < x.shape[axis] and part.stop <= x.shape[axis]):
                    raise Refusal(f"{NEEDS_SIZES} (a slice)")


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        sizes, left = self.sizes, self.sizes.term_of(self.value)
        right = sizes.term_of(other.value) if isinstance(other, Size) else SizeTerm(other)
        result = compare(left.at(sizes.real), right.at(sizes.real))
        sizes.conditions[Condition(compare, left, right, result)] = None
        return result

    return method


class Size(torch.SymInt):
    """A dynamic size, as a SymInt, which PyTorch takes without asking for its value.

    Any use but a multiplication, an exact division, adding zero or a comparison is refused.
    """

    def __init__(self, sizes: Sizes, value: int) -> None:
        self.sizes, self.value = sizes, value

    __eq__, __ne__, __lt__ = map(_comparison, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_comparison, (operator.le, operator.gt, operator.ge))

    def __mul__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, Tensor) else self.sizes.wrap(self.value * self._value_of(other))

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        quotient, rest = divmod(self.value, self._value_of(other))
        return self._refuse() if rest else self.sizes.wrap(quotient)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self if type(other) is int and other == 0 else self._refuse()

    __add__ = __radd__ = __sub__

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return str(self.sizes.term_of(self.value).at(self.sizes.real))

    def _value_of(self, other: Any) -> int:
        if type(other) is Size:
            return other.value
        self.sizes.check_fixed(other) if type(other) is int else self._refuse()
        return int(other)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Refusal(NEEDS_SIZES)

    __hash__ = __rsub__ = __mod__ = __truediv__ = __pow__ = _refuse
    __class__: Any = int  # for isinstance
    node = property(_refuse)  # which every other method of a SymInt reads
