"""FlashAttention, dense and over packed (varlen) sequences."""
