"""Products in portable Triton."""
