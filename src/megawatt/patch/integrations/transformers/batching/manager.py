"""The manager of transformers, whose background thread runs our engine."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

from megawatt.patch.base import patch_of
from megawatt.patch.integrations.transformers.batching.choice import TokenChoice
from megawatt.patch.integrations.transformers.batching.processor import BatchProcessor
from megawatt.patch.integrations.transformers.batching.session import BatchSession, current_analysis
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.runtime.pausing import POLL_SECONDS, CaptureGate
from megawatt.runtime.private import no_autocast
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.threads import holding_others

_logger = logging.getLogger("ContinuousBatchingLogger")  # the stock manager's


def new_manager(
    model: Any, patcher: Patcher, generation_config: Any = None, continuous_batching_config: Any = None, **others: Any
) -> "BatchManager":
    """Returns our manager, given the arguments of `init_continuous_batching`.

    Raises Refusal for a model that our engine cannot run.
    """
    generation = model.generation_config if generation_config is None else generation_config
    if generation is None:
        raise Refusal("it has no generation config")
    with _as_in_a_new_thread():
        BatchSession.acquire(current_analysis(model.eval(), patcher)).release()
    if generation.eos_token_id is None:
        generation.eos_token_id = -1  # as stock does
    config = continuous_batching_config or getattr(generation, "continuous_batching_config", None)
    config = config if isinstance(config, ContinuousBatchingConfig) else ContinuousBatchingConfig()
    return BatchManager(patcher, model, generation, config, **others)


class BatchManager(ContinuousBatchingManager):  # type: ignore[misc]
    """A manager of continuous batching that runs our engine.

    If the model is changed into one that our engine cannot run, the stock loop takes over its requests.
    """

    batch_processor: Any

    def __init__(self, patcher: Patcher, model: Any, generation: Any, config: Any, **others: Any) -> None:
        super().__init__(model, generation, config, **others)
        self._patcher, self._given_config, self._gate = patcher, config, CaptureGate()
        self._wake: threading.Event = vars(self).get("_wake_up_loop") or self._has_new_requests
        self._intake = threading.Lock()

    def switch_to_cb_friendly_attn(self, *_: Any, **__: Any) -> None:
        """Leaves the model's attention as it is."""

    def warmup(self) -> None:
        """Makes the processor. Graphs are captured for the sizes that occur, and kept for later managers."""
        if not self.is_running():
            with _as_in_a_new_thread(), contextlib.suppress(Refusal):  # which the loop will meet again
                self._follow_model()
        self.warmed_up = True

    def add_request(self, *args: Any, **kwargs: Any) -> Any:
        self._gate.note_event_loop()
        return super().add_request(*args, **kwargs)

    def add_requests(self, *args: Any, **kwargs: Any) -> Any:
        """Has the loop see them all at once, so that the cache is sized once and no batch depends on timing."""
        with contextlib.nullcontext() if self.input_queue.maxsize > 0 else self._intake:
            return super().add_requests(*args, **kwargs)

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> Any:
        for wait in self._short_waits(timeout):
            result = super().get_result(request_id, wait)
            if result is not None or not (self.output_router.output_queue.empty() and self.is_running()):
                break
        if result is None and request_id is None:  # it may have come since
            result = super().get_result(None, 0)
        return result

    def join(self, stop_trigger_time: float, timeout: float | None = None) -> None:
        for wait in self._short_waits(timeout):
            if (thread := self._generation_thread) is None or not thread.is_alive():
                break
            thread.join(wait)
        super().join(stop_trigger_time, 0)

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Leaves out the stock method's garbage collection, which takes as long as hundreds of steps."""
        status = self.background_thread_status
        if self._generation_thread is None or (hasattr(self, "pause") and status.is_pause_requested(local=True)):
            super().stop(block, timeout, keep_for_next_session, hard_stop)  # for its warning or its error
            return
        status.request_stop(status.HARD_STOP if hard_stop else status.FLUSH_AND_STOP, 0)
        self._wake.set()
        if block:
            self.join(time.perf_counter(), timeout)
        if keep_for_next_session:
            self.model._cached_continuous_batching_manager = self

    def _short_waits(self, timeout: float | None) -> Iterator[float]:
        """Cuts a wait into parts, between which this thread stands still for any capture."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            self._gate.pass_through()
            left = deadline - time.monotonic()
            yield min(max(left, 0), POLL_SECONDS)
            if left <= POLL_SECONDS:
                return

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        status, self.current_batch = self.background_thread_status, 0
        if (seed := self._given_config.seed) is not None:
            torch.manual_seed(seed)
        try:
            if (reason := self._serve_until_refused()) is not None:
                with self._handed_over(reason):
                    super()._run_generation_loop(*args, **kwargs)
            self._fail_the_rest(self._close(), RuntimeError("the manager was stopped before this request had ended"))
        except Exception as error:
            _logger.exception("megawatt's batching loop failed")
            status.request_stop(status.HARD_STOP, 0)
            processor, self.batch_processor = self.batch_processor, None  # its engine is not used again
            self._fail_the_rest([job.state for job in processor.jobs.values()] if processor else [], error)
            status.record_fatal_error(error)
        finally:
            status.mark_as_stopped()

    def _serve_until_refused(self) -> str | None:
        on_its_device = torch.cuda.device_of(next(self.model.parameters()))
        try:
            with torch.no_grad(), on_its_device, holding_others.set_to(self._gate.closed):
                self._serve()
        except Refusal as refusal:
            return str(refusal)
        return None

    def _serve(self) -> None:
        status, can_pause = self.background_thread_status, hasattr(self, "pause")
        if self.batch_processor is None:
            self._follow_model()
        while (stop := status.local_status) < status.HARD_STOP:
            self._wake.clear()
            if can_pause and status.is_pause_requested():
                self.batch_processor.deliver()
                status.pause_and_wait()
                self._update()
            # A cancellation frees its id for a new request, or else it means one that is still in the queue.
            cancelled = [each for each in _drained(self.cancel_queue) if not self.batch_processor.cancel(each)]
            if not self.input_queue.empty():
                with self._intake:
                    self._update()
            processor: BatchProcessor = self.batch_processor
            for request_id in cancelled:
                processor.cancel(request_id)
            if processor.jobs:
                with processor.session.patch.backend_log:
                    processor.run_batch()
                self.current_batch += 1
            elif stop == status.FLUSH_AND_STOP:
                return
            elif status.local_status == stop:
                self._wake.wait()

    def _update(self) -> None:
        self._follow_model()
        self.batch_processor.add(self._arrivals())

    def _follow_model(self) -> None:
        """Moves the requests to another engine if the model has changed."""
        analysis = current_analysis(self.model, self._patcher)
        earlier, config = self.batch_processor, self._given_config
        if earlier is None or earlier.session.analysis is not analysis:
            choice = TokenChoice(self.logit_processor, bool(self.generation_config.do_sample), config.return_logprobs)
            processor = BatchProcessor(BatchSession.acquire(analysis), config, choice, self.output_router)
            processor.add([] if earlier is None else earlier.close())
            self.batch_processor = processor

    def _arrivals(self) -> list[Any]:
        """Returns a request for each sequence that has been asked for. Those of one prompt will share its pages."""
        states = []
        for state in _drained(self.input_queue):
            children, state.num_children = range(state.num_children), 0
            states += [state, *(state.fork(f"{state.request_id}__child#{index}") for index in children)]
        return states

    def _close(self) -> list[Any]:
        processor, self.batch_processor = self.batch_processor, None
        return [] if processor is None else processor.close()

    def _fail_the_rest(self, states: list[Any], error: Exception) -> None:
        for state in (*states, *self._arrivals()):
            self.output_router.fail_and_deliver(state, error)

    @contextlib.contextmanager
    def _handed_over(self, reason: str) -> Iterator[None]:
        """Prepares the requests and the model for the stock loop."""
        if (patch := patch_of(self.model, "generate")) is not None:
            patch.note_fallback(f"the stock loop batched its requests, since {reason}")
        states = [state.create_equivalent_initial_request() for state in self._close()]
        with self.input_queue.mutex:  # `put` would block on a full queue
            self.input_queue.queue.extendleft(reversed(states))
        attention = self.model.config._attn_implementation
        super().switch_to_cb_friendly_attn(self.model)
        yield
        self.batch_processor = self._original_attn_impl = None
        if attention != self.model.config._attn_implementation:
            self.model.set_attn_implementation(attention)


@contextlib.contextmanager
def _as_in_a_new_thread() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), no_autocast():
        yield


def _drained(items: "queue.Queue[Any]") -> list[Any]:
    return [items.get_nowait() for _ in range(items.qsize())]
