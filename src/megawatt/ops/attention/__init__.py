"""FlashAttention, dense and over packed sequences."""
