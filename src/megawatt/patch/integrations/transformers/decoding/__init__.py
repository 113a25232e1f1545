"""Adapts a language model of transformers, and a call of its generate, to engines/decode."""
