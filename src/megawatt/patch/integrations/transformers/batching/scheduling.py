"""The scheduler of transformers, over our cache. It picks each batch's requests and cuts their prompts into chunks."""

import sys
from array import array
from collections.abc import Sequence
from typing import Any, NoReturn

from transformers.generation.continuous_batching.requests import RequestStatus
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, FIFOScheduler

from megawatt.engines.decode.batch_cache import BatchCache
from megawatt.engines.decode.cache import PAGE_TOKENS
from megawatt.engines.decode.prefix_pool import page_keys
from megawatt.runtime.refusal import Refusal


class Job:
    """A request, from its arrival to its last token. `state` is its `RequestState`."""

    __slots__ = ("is_over", "keys", "launches_left", "max_tokens", "row", "shares", "state", "tokens")

    def __init__(self, state: Any, max_tokens: int, shares: bool) -> None:
        self.state, self.max_tokens, self.shares, self.is_over = state, max_tokens, shares, False
        self.row: int | None = None
        self.rewind()

    def rewind(self) -> None:
        """Makes all its tokens so far the prompt that is still to run."""
        self.tokens = self.text()
        self.keys = page_keys(self.tokens) if self.shares else []
        self.launches_left = self.max_tokens - len(self.state.generated_tokens)  # of those that choose a token
        self.state.status = RequestStatus.PENDING

    def text(self) -> "array[int]":
        return array("q", [*self.state.initial_tokens, *self.state.generated_tokens])


class Blocks:
    """Our cache as the scheduler's `PagedAttentionCache`, with the names that each supported release uses."""

    # Nothing limits the keys that a batch may read, and `tokens_to_run` does the sharing.
    max_blocks_per_request = max_block_table_length = max_decode_fast_path_length = sys.maxsize
    block_size, num_full_attention_groups, read_cache_limit = PAGE_TOKENS, 1, None
    use_prefix_sharing = allow_block_sharing = False
    num_blocks = 1  # so that the number of free ones is their share

    def __init__(self, cache: BatchCache, jobs: dict[str, Job]) -> None:
        self.cache, self.jobs = cache, jobs
        self.free_share, self.is_full = 1.0, False  # a request has been denied, and none has left since

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"this release's scheduler asks its cache for {name}")

    def get_num_free_blocks(self) -> float:
        return self.free_share

    def count_new_complete_blocks(self, *_: Any) -> int:
        return 0

    def tokens_to_run(self, state: Any) -> Sequence[int]:
        """Skips as much of a waiting request's prompt as the cache has, but its last token, whose logits are needed."""
        if state.status == RequestStatus.DECODING:
            return (0,)
        if state.status == RequestStatus.PENDING and not self.is_full:
            job = self.jobs[state.request_id]
            pages = self.cache.cached_pages(job.keys[: (len(job.tokens) - 1) // PAGE_TOKENS])
            state.position_offset = pages * PAGE_TOKENS
            state.remaining_prefill_tokens = job.tokens[state.position_offset :]
        return state.remaining_prefill_tokens or (0,)

    def can_store_request_tokens(self, state: Any, count: int) -> bool:
        cache, job = self.cache, self.jobs[state.request_id]
        if is_new := job.row is None:
            if self.is_full or not cache.free_rows:
                self.is_full = True
                return False
            job.row = cache.open(job.keys, state.position_offset // PAGE_TOKENS)
        row: Any = job.row
        if not cache.make_room(row, count):
            if is_new:
                self.close(job)
            self.is_full = True
            return False
        # A later request of the same chunk may share these pages, since a layer writes all keys before it reads any.
        if job.keys and cache.lengths[row] < len(job.tokens):
            cache.publish(row, job.keys[: (cache.lengths[row] + count) // PAGE_TOKENS])
        return True

    def free_blocks(self, request_id: str) -> None:
        if (job := self.jobs.get(request_id)) is not None and job.row is not None:
            if job.shares and self.cache.lengths[job.row] > len(job.tokens):  # for the next turn of a conversation
                self.cache.publish(job.row, page_keys(job.text()[: self.cache.lengths[job.row]]))
            self.close(job)
        self.is_full = False

    def close(self, job: Job) -> None:
        if job.row is not None:
            self.cache.close(job.row)
            job.row = None


class _OverOurCache:
    """Replaces the methods in which releases differ in what they ask of their cache."""

    cache: Blocks
    safety_margin: float

    def _infer_request_tokens(self, state: Any, *_: Any) -> Sequence[int]:
        return self.cache.tokens_to_run(state)

    def _allocate_blocks_if_needed(self, state: Any, count: int) -> bool:
        return self.cache.can_store_request_tokens(state, count)

    def _try_to_meet_safety_margin(self) -> bool:
        return self.cache.free_share >= self.safety_margin


def new_scheduler(blocks: Blocks, config: Any, max_requests: int) -> Any:
    stock = SCHEDULER_MAPPING.get(config.scheduler_type, FIFOScheduler)
    kind = type(stock.__name__, (_OverOurCache, stock), {})
    return kind(cache=blocks, safety_margin=config.safety_margin, max_requests_per_batch=max_requests)
