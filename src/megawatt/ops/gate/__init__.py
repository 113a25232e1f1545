"""Gated activations, and the gated MLP around them."""
