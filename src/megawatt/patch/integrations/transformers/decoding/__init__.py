"""Reads a language model of transformers, and a call of its generate, into the terms of engines/decode."""
