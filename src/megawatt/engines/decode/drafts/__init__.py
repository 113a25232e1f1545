"""Speculative decoding of one row: a drafter guesses some tokens, and one step verifies them all."""

from megawatt.engines.decode.columns import MAX_POSITIONS
from megawatt.engines.decode.drafts.assistant import Assistant
from megawatt.engines.decode.drafts.lookup import PromptLookup
from megawatt.engines.decode.drafts.loop import DraftLoop

__all__ = ["MAX_POSITIONS", "Assistant", "DraftLoop", "PromptLookup"]
