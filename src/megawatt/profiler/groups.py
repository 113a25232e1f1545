"""Groups of ops that one kernel could do: chains of passes over memory, and attention that writes out its scores."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import torch

from megawatt.profiler.counter import Op

_FUSABLE = ("pointwise", "reduction", "copy")
_FEWEST_QUERIES = 16


class Flow:
    """Which op read what from which."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.readers: dict[tuple[int, int], list[int]] = defaultdict(list)  # by maker and storage
        for index, op in enumerate(ops):
            for read in op.reads:
                self.readers[read.maker, read.storage].append(index)

    def chains(self, taken: Container[int]) -> Iterator[list[int]]:
        """Connected ops of one direction. They have the same depth in other ops, so none of those lies between."""
        depths, chain_of = dict[int, int](), dict[int, list[int]]()
        for index, op in enumerate(self.ops):
            makers = {read.maker for read in op.reads if read.maker in depths}
            fusable = op.kind in _FUSABLE and index not in taken
            depths[index] = max((depths[maker] for maker in makers), default=0) + (not fusable)
            if fusable and op.ms:
                beside = (m for m in makers if depths[m] == depths[index] and self.ops[m].is_backward == op.is_backward)
                joined = {id(chain_of[maker]): chain_of[maker] for maker in beside if maker in chain_of}
                chain, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
                for member in (*itertools.chain(*others), index):
                    chain.append(member)
                    chain_of[member] = chain
        return (sorted(chain) for chain in {id(each): each for each in chain_of.values()}.values() if len(chain) > 1)

    def fused_bytes(self, chain: Sequence[int]) -> int:
        """What comes from outside is read once, and only what is wanted outside is written."""
        inside, touched = set(chain), dict[tuple[int, int], int]()
        for op in (self.ops[index] for index in chain):
            for access in (*op.reads, *op.writes):
                readers = self.readers.get((access.maker, access.storage), ())
                if access.maker not in inside or not readers or not inside.issuperset(readers):
                    key = access.maker, access.storage
                    touched[key] = max(touched.get(key, 0), access.bytes)
        return sum(touched.values())

    def score_matrices(self) -> dict[tuple[int, ...], list[int]]:
        """For each shape that goes from a product through a softmax into a product, the ops that touch it."""
        shapes = {}
        for index, op in enumerate(self.ops):
            shape = op.reads[0].shape if op.name in ("_softmax", "_safe_softmax") else torch.Size()
            is_matrix = len(shape) > 1 and shape[-2] >= _FEWEST_QUERIES
            if is_matrix and self._meets_product(index, -1) and self._meets_product(index, 1):
                shapes[shape.numel(), *sorted(shape[-2:])] = tuple(shape)
        found = defaultdict(list)
        for index, op in enumerate(self.ops if shapes else ()):
            keys = ((access.shape.numel(), *sorted(access.shape[-2:])) for access in (*op.reads, *op.writes))
            if (key := next((key for key in keys if key in shapes), None)) is not None:
                found[shapes[key]].append(index)
        return found

    def _meets_product(self, start: int, direction: int) -> bool:
        """Through passes over a tensor of the same size, toward the makers or the readers, and with no weight."""
        size, pending, seen = self.ops[start].reads[0].shape.numel(), [start], {start}
        while pending:
            op = self.ops[pending.pop()]
            sized = [a for a in (op.reads if direction < 0 else op.writes) if a.shape.numel() == size and a.maker >= 0]
            nexts = (i for a in sized for i in ([a.maker] if direction < 0 else self.readers[a.maker, a.storage]))
            for index in set(nexts) - seen:
                other = self.ops[index]
                if other.kind == "product" and not other.is_backward:
                    return other.name != "addmm"
                if other.kind in _FUSABLE or other.name == "bernoulli_":
                    seen.add(index)
                    pending.append(index)
        return False
