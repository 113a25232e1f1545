"""Cross entropy, alone or fused with the linear layer before it."""
