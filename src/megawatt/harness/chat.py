"""`megawatt generate --chat` with no prompt: a conversation that keeps its KV cache between turns."""

import inspect
import itertools
import operator
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.harness import models
from megawatt.patch.integrations.transformers.decoding.support import CACHE_NAMES

Turn = dict[str, str]


class TooLongError(ValueError):
    """A message does not fit the model, even with no turn before it."""


class Reply(NamedTuple):
    tokens: int
    seconds: float
    reused_tokens: int  # of the prompt, which the cache held
    dropped_turns: int
    is_interrupted: bool


class Conversation:
    """The turns so far, and the cache of the tokens that the model has read."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.turns = model, tokenizer, list[Turn]()
        self._max_length = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        arguments = inspect.signature(type(model).forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in arguments), "")
        self._cache, self._cached_tokens = None, list[int]()
        model.generation_config.cache_implementation = None  # which would rule out passing a cache

    def reply(self, message: str, max_new_tokens: int, streamer: Any = None, **options: Any) -> Reply:
        """Adds a message and its reply. Ctrl-C ends the reply where it is."""
        turns, prompt = self._fitting([*self.turns, {"role": "user", "content": message}], max_new_tokens)
        dropped, (cache, reused) = len(self.turns) + 1 - len(turns), self._take_cache(prompt)
        inputs, recorder = torch.tensor([prompt], device=self.model.device), _Recorder(streamer)
        options |= {"max_new_tokens": min(max_new_tokens, self._max_length - len(prompt)), "use_cache": True}
        options |= {"attention_mask": torch.ones_like(inputs)} | ({self._cache_name: cache} if reused else {})
        start, is_interrupted = time.perf_counter(), False
        try:
            output = self.model.generate(inputs, **options, streamer=recorder, return_dict_in_generate=True)
            self._cache, self._cached_tokens = output.get(self._cache_name), output.sequences[0, :-1].tolist()
        except KeyboardInterrupt:  # which may have come between two layers, so the cache stays dropped
            is_interrupted = True
            recorder.end()
        seconds, new = time.perf_counter() - start, recorder.tokens[len(prompt) :]
        self.turns = [*turns, {"role": "assistant", "content": self.tokenizer.decode(new, skip_special_tokens=True)}]
        return Reply(len(new), seconds, reused, dropped, is_interrupted)

    def _fitting(self, turns: list[Turn], max_new_tokens: int) -> tuple[list[Turn], list[int]]:
        """Returns the latest turns that leave room for a reply, and their tokens."""
        room = min(max_new_tokens, self._max_length // 2)
        prompt = self._tokens_of(turns[-1:])
        if len(prompt) >= self._max_length:
            raise TooLongError(f"the message has {len(prompt)} tokens, and the model takes {self._max_length} in all")
        for first in range(0, len(turns) - 1, 2):
            if len(longer := self._tokens_of(turns[first:])) + room <= self._max_length:
                return turns[first:], longer
        return turns[-1:], prompt

    def _tokens_of(self, turns: list[Turn]) -> list[int]:
        return list(self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))

    def _take_cache(self, prompt: list[int]) -> tuple[Any, int]:
        """Returns the cache, cut to the start that it shares with the prompt. A template may rewrite earlier turns."""
        cache, self._cache = self._cache, None
        are_equal = map(operator.eq, self._cached_tokens, prompt[:-1])
        shared = sum(itertools.takewhile(bool, are_equal))
        if cache is None or not shared:
            return None, 0
        if stale := len(self._cached_tokens) - shared:
            try:
                cache.crop(-stale)
            except RuntimeError:  # a recurrent state, or a window that has moved on
                return None, 0
        return cache, shared


class _Recorder:
    """A streamer that keeps the tokens, so that an interrupted reply is known."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self.tokens = streamer, list[int]()

    def put(self, tokens: Tensor) -> None:
        self.tokens += tokens.flatten().tolist()
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()


def converse(model: Any, tokenizer: Any, seed: int | None, **options: Any) -> None:
    """Replies on stdout to each line of stdin. All else goes to stderr."""
    if model.device.type == "cuda":  # keeps compilation out of the first replies
        warm_up = Conversation(model, tokenizer)
        for message in ("Hello", "Go on"):
            warm_up.reply(message, **options | {"max_new_tokens": 2})
    torch.manual_seed(torch.seed() if seed is None else seed)
    conversation = Conversation(model, tokenizer)
    for message in _messages():
        streamer = models.transformers().TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        try:
            _note(_describe(conversation.reply(message, streamer=streamer, **options)))
        except TooLongError as error:
            _note(f"Skipped, since {error}.")


def _messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        _note("Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
    while True:
        if is_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return _note("") if is_terminal else None
        if line.strip():
            yield line.strip().encode(errors="replace").decode()  # a tokenizer takes no undecodable bytes


def _describe(reply: Reply) -> str:
    parts = [f"{reply.tokens} tokens", f"tokens per second: {reply.tokens / reply.seconds:.1f}"]
    parts.append(f"{reply.reused_tokens} tokens of the prompt were in the cache")
    if reply.dropped_turns:
        parts.append(f"the oldest {reply.dropped_turns} turns were dropped to fit the model's length")
    return "; ".join(["stopped"] * reply.is_interrupted + parts)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
