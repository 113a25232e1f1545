"""Which contenders a benchmark runs."""

from collections.abc import Iterable
from typing import NamedTuple

OF_WORKLOADS = ("stock", "megawatt", "Liger", "torch.compile")


class Selection(NamedTuple):
    """Selects each name and its variants, as `megawatt` does `megawatt, int8`. Without names it selects everyone."""

    names: tuple[str, ...] = ()

    def selects(self, contender: str) -> bool:
        return not self.names or family(contender) in self.names


EVERYONE = Selection()


def family(contender: str) -> str:
    return contender.partition(",")[0]


def known_names(peers_of_ops: Iterable[str]) -> list[str]:
    return list(dict.fromkeys((*OF_WORKLOADS, *map(family, peers_of_ops))))


def role_of(contender: str) -> str:
    return "ours" if family(contender) == "megawatt" else "peer"
