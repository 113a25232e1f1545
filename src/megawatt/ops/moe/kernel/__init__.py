"""The Triton kernels around the experts' grouped GEMMs."""
