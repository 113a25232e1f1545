"""Whole loops of inference. They take plain tensors, tables and callables."""
