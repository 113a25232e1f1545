"""Triton kernels: the fused conv1d, and the passes around a conv2d."""
