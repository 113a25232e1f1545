"""The portable Triton GEMM and its auxiliary kernels."""
