"""Modules over `megawatt.ops`, with the constructor arguments and parameter names of their torch.nn counterparts."""

from megawatt.nn.multihead import MultiheadAttention
from megawatt.nn.norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "MultiheadAttention", "RMSNorm"]
