"""Takes requests through the scheduler and our engine. The host runs a batch ahead of the tokens that it has seen."""

import functools
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from megawatt.engines.decode.batch_engine import MAX_ROWS
from megawatt.engines.decode.cache import PAGE_TOKENS
from megawatt.engines.decode.loop import MAX_RESERVED, TokenCopy
from megawatt.patch.integrations.transformers.batching.choice import TokenChoice
from megawatt.patch.integrations.transformers.batching.scheduling import Blocks, Job, new_scheduler
from megawatt.patch.integrations.transformers.batching.session import BatchSession
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.forcing import forces_reference

_BATCH_TOKENS, _MIN_BATCH_TOKENS = 16384, 64
_REFERENCE_BATCH_TOKENS = 512  # the reference attention builds all of a chunk's scores
_MAX_CHUNK_KEYS = 1 << 17  # of several rows together, which a layer gathers at once
_MEMORY_SHARE = 0.8
_ADVICE = "shorten it, or raise num_blocks or max_memory_percent"


class _Launch(NamedTuple):
    jobs: Sequence[Job | None]  # None for a row whose prompt has not ended
    copies: Sequence[TokenCopy]  # of the tokens, and of any log-probabilities


class BatchProcessor:
    """Schedules the requests, launches each batch and delivers its tokens.

    `config` is the user's `ContinuousBatchingConfig`, and `router` the manager's `OutputRouter`.
    """

    _batch_tokens: int

    def __init__(self, session: BatchSession, config: Any, choice: TokenChoice, router: Any) -> None:
        self.session, self._config, self._choice, self._router = session, config, choice, router
        self.jobs, self._has_new_requests = dict[str, Job](), False
        self._steady: list[Any] = []  # the last batch, if it was a step of all active requests
        self._engine, self._cache = session.engine, session.engine.cache
        self._blocks, self._launches = Blocks(self._cache, self.jobs), list[_Launch]()
        self._max_requests = min(config.max_requests_per_batch or MAX_ROWS, MAX_ROWS)
        self.scheduler = new_scheduler(self._blocks, config, self._max_requests)
        tokens = (config.num_blocks or 0) * (getattr(config, "page_size", None) or config.block_size)
        self._cache.max_pages = ceil_div(tokens, PAGE_TOKENS) or sys.maxsize
        self._cache.memory_share = config.max_memory_percent or _MEMORY_SHARE
        self._lift_limits()
        self.max_single_request_tokens = self._cache.max_length

    @property
    def cache(self) -> "BatchProcessor":
        """Returns what answers the three questions below, which the manager and the server ask of a cache."""
        return self

    def can_hold_request(self, length: int) -> bool:
        return length <= self.max_single_request_tokens

    def compute_free_capacity(self) -> float:
        return self._blocks.free_share

    def release_memory(self) -> int:
        self._preempt_all()
        return self._cache.drop_pages()

    def add(self, states: Sequence[Any]) -> None:
        """Queues requests, and fails those that cannot run. The weights may have changed since the last call."""
        if not self.jobs:
            if not states:
                return
            self._lift_limits()
        if (int8_weights := self.session.analysis.int8_weights) is not None:
            int8_weights.refresh()
        if self._config.allow_block_sharing and self.session.weights_have_changed():
            self._cache.forget_prefixes()
            for job in (job for job in self.jobs.values() if job.row is not None):
                job.shares, job.keys = False, []
        self.max_single_request_tokens = self._cache.max_length
        for state in states:
            try:
                self.jobs[state.request_id] = self._checked(state, self.max_single_request_tokens)
            except (OverflowError, TypeError, ValueError) as error:
                self._router.fail_and_deliver(state, error)
            else:
                self.scheduler.add_waiting_request(state)
        self._has_new_requests = True

    def cancel(self, request_id: str) -> bool:
        """Cancels a request, and returns whether there was one."""
        if (job := self.jobs.get(request_id)) is not None:
            self.scheduler.set_request_cancellation(request_id)
            self.scheduler.clear_cancelled_requests()
            job.is_over = True
            del self.jobs[request_id]
        return job is not None

    def fail(self, job: Job, error: Exception) -> None:
        self.cancel(job.state.request_id)
        self._router.fail_and_deliver(job.state, error)

    def close(self) -> list[Any]:
        """Gives the engine back, and returns the requests that have not ended."""
        self._preempt_all()
        self.session.release()
        return [job.state for job in self.jobs.values()]

    def run_batch(self) -> None:
        """Launches the next batch, and then delivers the tokens of the one before."""
        earlier = len(self._launches)
        try:
            is_stuck = not self._launch_batch()
        except torch.OutOfMemoryError as error:
            message = str(error)
        else:
            self.deliver(earlier)
            if is_stuck and not earlier:
                self._evict()
            return
        self._ask_for_less(message)  # outside the handler, whose traceback holds the batch's tensors

    def deliver(self, count: int | None = None) -> None:
        """Waits for the oldest launches, or for all, and hands their tokens to the requests."""
        outputs: list[Any] = []
        for _ in range(len(self._launches) if count is None else count):
            jobs, copies = self._launches.pop(0)
            tokens, *logprobs = (next(copy.wait())[1] for copy in copies)
            self._engine.last_engine.check()
            for job, token, logprob in zip(jobs, tokens, logprobs[0] if logprobs else [None] * len(jobs), strict=True):
                if job is None or job.is_over:
                    continue
                state = job.state
                if state.update_and_check_completion(token, logprob):
                    self.scheduler.finish_request(state.request_id)
                    self.jobs.pop(state.request_id).is_over = True
                elif len(state.generated_tokens) == job.max_tokens:
                    self._router.deliver_batch(outputs)  # its earlier tokens come first
                    outputs = []
                    self.fail(job, self._too_long(len(job.text())))
                    continue
                if state.streaming or job.is_over:
                    outputs.append(state.to_generation_output())
        self._router.deliver_batch(outputs)

    def _checked(self, state: Any, max_cached: int) -> Job:
        analysis, length = self.session.analysis, len(state.initial_tokens)
        limit = sys.maxsize if state.max_new_tokens is None else max(state.max_new_tokens, 1)
        job = Job(state, min(limit, analysis.hard_max_length + 1 - length), self._config.allow_block_sharing)
        if state.request_id in self.jobs:
            raise ValueError(f"a request with the id {state.request_id!r} is still running")
        self._choice.check(state.logit_processor_kwargs)
        if not length:
            raise ValueError("input_ids must not be empty")
        if not 0 <= (low := min(job.tokens)) <= (high := max(job.tokens)) < len(analysis.weight):
            raise ValueError(f"tokens must be in [0, {len(analysis.weight) - 1}], got {low} to {high}")
        if length > analysis.hard_max_length:
            raise self._too_long(length)
        if length > max_cached:
            raise ValueError(f"the prompt has {length} tokens, and the KV cache can hold {max_cached}; {_ADVICE}")
        return job

    def _too_long(self, length: int) -> ValueError:
        limit = self.session.analysis.hard_max_length
        return ValueError(f"the model takes at most {limit} tokens (max_position_embeddings), and got {length}")

    def _make_room_for_waiting(self) -> None:
        places = max(self._max_requests - len(self.scheduler.active_requests), 0)
        jobs = [self.jobs[each] for each in list(self.scheduler.waiting_requests_order)[:places]]
        shared = {key for job in jobs for key in job.keys}
        lengths = (len(job.tokens) + min(job.launches_left, MAX_RESERVED) for job in jobs)
        own = sum(ceil_div(n, PAGE_TOKENS) - len(job.keys) for job, n in zip(jobs, lengths, strict=True))
        self._cache.expect(len(shared) + own, len(jobs), self._batch_tokens)

    def _launch_batch(self) -> bool:
        """Launches the next batch. Returns False if no request could be scheduled."""
        prompts, stepping = self._next_batch()
        for chunk in self._chunks_of(prompts):
            self._prefill(chunk)
        if stepping:
            choose = functools.partial(self._choice, [job.state for job in stepping])
            rows: list[Any] = [job.row for job in stepping]
            self._note(stepping, self._engine.step(rows, choose, self.session.takes_megakernel))
            self.session.note_step()
        for job in (*stepping, *(job for job, _ in prompts if not job.state.remaining_prefill_tokens)):
            job.launches_left -= 1
            if not job.launches_left:  # its row is free for the next batch, before its last token is known
                self.scheduler.finish_request(job.state.request_id)
        return bool(prompts or stepping)

    def _next_batch(self) -> tuple[list[tuple[Job, int]], list[Job]]:
        """Returns the requests that run some of their prompt, with how much, and those that take a step."""
        scheduler, cache, active = self.scheduler, self._cache, len(self.scheduler.active_requests)
        if self._has_new_requests or not cache.pages:
            self._has_new_requests = False
            self._make_room_for_waiting()
        scheduler.block_new_requests = self._blocks.is_full or active >= scheduler.max_requests_per_batch
        if scheduler.waiting_requests and not scheduler.block_new_requests:
            self._blocks.free_share = cache.free_share
        elif len(self._steady) == active > 0 and all(cache.make_room(job.row, 1) for job in self._steady):
            return [], self._steady  # which the scheduler would choose again, at more than the rest of a step's cost
        prompts, stepping = [], []
        for future in scheduler.schedule_batch(self._batch_tokens, sys.maxsize)[0] or ():
            job: Any = self.jobs[future.state.request_id]
            if cache.lengths[job.row] < len(job.tokens):
                future.state.position_offset += future.query_length
                prompts.append((job, future.query_length))
            else:
                stepping.append(job)
        self._steady = stepping if len(stepping) == len(scheduler.active_requests) else []
        return prompts, stepping

    def _chunks_of(self, prompts: list[tuple[Any, int]]) -> Iterator[list[tuple[Any, int]]]:
        first = keys = 0
        for index, (job, count) in enumerate(prompts):
            keys += (own := self._cache.lengths[job.row] + count)
            if keys > _MAX_CHUNK_KEYS and index > first:
                yield prompts[first:index]
                first, keys = index, own
        if prompts:
            yield prompts[first:]

    def _prefill(self, chunk: list[tuple[Any, int]]) -> None:
        lengths, tokens = self._cache.lengths, array("q")
        jobs, counts = [job for job, _ in chunk], [count for _, count in chunk]
        for job, count in chunk:
            tokens += job.tokens[lengths[job.row] : lengths[job.row] + count]
        choose = functools.partial(self._choice, [job.state for job in jobs])
        results = self._engine.prefill(tokens, [job.row for job in jobs], counts, choose)
        self._note([job if lengths[job.row] == len(job.tokens) else None for job in jobs], results)

    def _note(self, jobs: Sequence[Job | None], results: Sequence[torch.Tensor]) -> None:
        self._launches.append(_Launch(jobs, [TokenCopy(x[None]) for x in results]))

    def _evict(self) -> None:
        """Frees the pages of the newest request, which is computed again later, or fails one that is alone."""
        active = list(self.scheduler.active_requests)
        job = self.jobs[active[-1] if active else self.scheduler.waiting_requests_order[0]]
        if len(active) > 1:
            self._preempt(job)
            self._blocks.is_full = True
        else:
            self.fail(job, MemoryError(f"the KV cache cannot hold this request's {len(job.text())} tokens; {_ADVICE}"))

    def _preempt(self, job: Job) -> None:
        self.scheduler.finish_request(job.state.request_id)
        job.rewind()
        self.scheduler.add_waiting_request(job.state)
        self.scheduler.waiting_requests_order.rotate()  # it keeps its place before those that came later

    def _preempt_all(self) -> None:
        """Empties the cache, whatever became of the last batch."""
        self.deliver()
        self.scheduler.reset()
        for job in self.jobs.values():
            self._blocks.close(job)
            job.rewind()
            self.scheduler.add_waiting_request(job.state)
        self._cache.forget_prefixes()
        self._blocks.is_full = False

    def _ask_for_less(self, message: str) -> None:
        """Starts again with smaller batches, after the device has run out of memory."""
        running = max(len(self.scheduler.active_requests), 1)
        self._preempt_all()
        self._engine.drop_graphs()
        if self._cache.limit_to_less():
            self._batch_tokens = max(self._batch_tokens // 2, _MIN_BATCH_TOKENS)
        elif self._batch_tokens > _MIN_BATCH_TOKENS or running > 1:
            self._batch_tokens = max(self._batch_tokens // 4, _MIN_BATCH_TOKENS)
            self.scheduler.max_requests_per_batch = ceil_div(running, 2)
        elif self.jobs:
            self.fail(next(iter(self.jobs.values())), MemoryError(f"the device has no memory for it: {message}"))

    def _lift_limits(self) -> None:
        default = _REFERENCE_BATCH_TOKENS if forces_reference() else _BATCH_TOKENS
        self._batch_tokens = self._config.max_batch_tokens or default
        self.scheduler.max_requests_per_batch = self._max_requests
        self._cache.lift_limit()
