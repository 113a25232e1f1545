"""The Triton kernels that read quantised weights."""
