"""The MLP, plain and gated."""
