"""Finds groups of ops that one kernel could run: chains of memory-bound ops, and attention with materialized scores."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import torch

from megawatt.profiler.counter import Op

_FUSIBLE = ("pointwise", "reduction", "copy")
_MIN_QUERIES = 16


class DataflowGraph:
    """The producer-consumer graph of a run's ops."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.consumers: dict[tuple[int, int], list[int]] = defaultdict(list)  # by producer and storage
        for index, op in enumerate(ops):
            for read in op.reads:
                self.consumers[read.producer, read.storage].append(index)

    def chains(self, claimed: Container[int]) -> Iterator[list[int]]:
        """Yields connected fusible ops, all forward or all backward.

        The ops of a chain lie at the same depth, counted in unfusible ops, so no unfusible op comes between them.
        """
        depths, chain_of = dict[int, int](), dict[int, list[int]]()
        for index, op in enumerate(self.ops):
            producers = {read.producer for read in op.reads if read.producer in depths}
            fusible = op.kind in _FUSIBLE and index not in claimed
            depths[index] = max((depths[producer] for producer in producers), default=0) + (not fusible)
            if fusible and op.ms:
                neighbours = (
                    m for m in producers if depths[m] == depths[index] and self.ops[m].is_backward == op.is_backward
                )
                joined = {id(chain_of[producer]): chain_of[producer] for producer in neighbours if producer in chain_of}
                chain, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
                for member in (*itertools.chain(*others), index):
                    chain.append(member)
                    chain_of[member] = chain
        return (sorted(chain) for chain in {id(each): each for each in chain_of.values()}.values() if len(chain) > 1)

    def fused_bytes(self, chain: Sequence[int]) -> int:
        """Returns the traffic of a fused chain: its inputs are read once, and its intermediates are never written."""
        inside, touched = set(chain), dict[tuple[int, int], int]()
        for op in (self.ops[index] for index in chain):
            for access in (*op.reads, *op.writes):
                consumers = self.consumers.get((access.producer, access.storage), ())
                if access.producer not in inside or not consumers or not inside.issuperset(consumers):
                    key = access.producer, access.storage
                    touched[key] = max(touched.get(key, 0), access.bytes)
        return sum(touched.values())

    def score_matrices(self) -> dict[tuple[int, ...], list[int]]:
        """Maps each shape that goes from a GEMM through a softmax into a GEMM to the ops that touch it."""
        shapes = {}
        for index, op in enumerate(self.ops):
            shape = op.reads[0].shape if op.name in ("_softmax", "_safe_softmax") else torch.Size()
            is_matrix = len(shape) > 1 and shape[-2] >= _MIN_QUERIES
            if is_matrix and self._reaches_gemm(index, -1) and self._reaches_gemm(index, 1):
                shapes[shape.numel(), *sorted(shape[-2:])] = tuple(shape)
        found = defaultdict(list)
        for index, op in enumerate(self.ops if shapes else ()):
            keys = ((access.shape.numel(), *sorted(access.shape[-2:])) for access in (*op.reads, *op.writes))
            if (key := next((key for key in keys if key in shapes), None)) is not None:
                found[shapes[key]].append(index)
        return found

    def _reaches_gemm(self, start: int, direction: int) -> bool:
        """Returns whether fusible ops on tensors of the same size lead to a forward GEMM that has no bias.

        A `direction` of -1 searches toward the producers, and 1 toward the consumers.
        """
        size, pending, seen = self.ops[start].reads[0].shape.numel(), [start], {start}
        while pending:
            op = self.ops[pending.pop()]
            same_size = [
                a for a in (op.reads if direction < 0 else op.writes) if a.shape.numel() == size and a.producer >= 0
            ]
            nexts = (
                i for a in same_size for i in ([a.producer] if direction < 0 else self.consumers[a.producer, a.storage])
            )
            for index in set(nexts) - seen:
                other = self.ops[index]
                if other.kind == "gemm" and not other.is_backward:
                    return other.name != "addmm"
                if other.kind in _FUSIBLE or other.name == "bernoulli_":
                    seen.add(index)
                    pending.append(index)
        return False
