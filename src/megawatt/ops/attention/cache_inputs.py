"""The inputs of attention against a KV cache, which the reference and the append kernel share."""

from typing import NamedTuple

from torch import Tensor

from megawatt.ops.attention.problem import UNBOUNDED, AttentionOptions

OUT_OF_RANGE = "cache_seqlens, cache_leftpad and the indices of pages must stay within the cache and the rotary tables"


class KVCacheView(NamedTuple):
    k: Tensor  # [B, capacity, Hkv, D], or with a table [pages, page size, Hkv, D]
    v: Tensor
    lengths: Tensor | int  # [B], before anything is appended
    starts: Tensor | None = None  # [B]: where each sequence begins, after its padding
    table: Tensor | None = None  # the block table of a paged cache, [B, pages of a sequence]

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


class NewTokens(NamedTuple):
    """The keys and values that a call appends. Given `cos` and `sin`, RoPE is first applied to the queries and these
    keys.
    """

    k: Tensor  # [B, S, Hkv, D]
    v: Tensor
    cos: Tensor | None = None  # [positions, rotated dimensions / 2]
    sin: Tensor | None = None
    interleaved: bool = True


def queries_advance(options: AttentionOptions) -> bool:
    """Returns whether each query gets a RoPE position of its own. In full attention all take the first new position."""
    return options.left < UNBOUNDED or options.right < UNBOUNDED
