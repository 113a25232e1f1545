"""Pieces of Triton code that kernels share."""
