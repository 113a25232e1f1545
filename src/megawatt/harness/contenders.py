"""Selection of the implementations (contenders) that a benchmark runs."""

from collections.abc import Iterable
from typing import NamedTuple

WORKLOAD_CONTENDERS = ("stock", "megawatt", "Liger", "torch.compile")


class Selection(NamedTuple):
    """Selects each name and its variants: `megawatt` also selects `megawatt, int8`. No names selects all."""

    names: tuple[str, ...] = ()

    def selects(self, contender: str) -> bool:
        return not self.names or family(contender) in self.names


ALL_CONTENDERS = Selection()


def family(contender: str) -> str:
    return contender.partition(",")[0]


def known_names(op_peers: Iterable[str]) -> list[str]:
    return list(dict.fromkeys((*WORKLOAD_CONTENDERS, *map(family, op_peers))))


def role_of(contender: str) -> str:
    return "ours" if family(contender) == "megawatt" else "peer"
