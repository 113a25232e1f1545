"""Inference loops, for decoding and for denoising. They take plain tensors, tables and callables."""
