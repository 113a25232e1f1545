"""Modules over `megawatt.ops`, with the constructor arguments and parameter names of their torch.nn counterparts."""

from megawatt.nn.block import TransformerBlock
from megawatt.nn.linear import Linear
from megawatt.nn.multihead import MultiheadAttention
from megawatt.nn.norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "Linear", "MultiheadAttention", "RMSNorm", "TransformerBlock"]
