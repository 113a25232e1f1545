"""The options of rotary position embedding, which cover the ways in which models lay out its pairs and tables."""

from typing import NamedTuple


class RopeOptions(NamedTuple):
    interleaved: bool  # a pair is two neighbours (GPT-J style), not half the rotary dimension apart (GPT-NeoX style)
    interleaved_out: bool  # the same for the output, which DeepSeek-V3 lays out otherwise than the input
    # What a table has a column for: "elements" or "pairs". With "complex", one table holds each pair's cos and sin.
    tables: str = "elements"
    at_end: bool = False  # the last columns of a head are rotated, not the first
    learned_tables: bool = False  # only with the defaults of `tables`, `at_end` and `eps`
    eps: float | None = None  # of an RMSNorm of each head, before the rotation
    offset: float = 0.0  # added to that norm's weights
    q_in_fp32: bool = False  # the output is fp32 whatever the input is, as fp32 weights or tables make it
    k_in_fp32: bool = False

    def pair_count(self, table_width: int) -> int:
        return table_width if self.tables == "pairs" else table_width // 2
