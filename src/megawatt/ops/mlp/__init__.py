"""The plain and the gated MLP."""
