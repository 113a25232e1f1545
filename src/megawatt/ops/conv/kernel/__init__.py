"""The 1-D convolution, and the passes after a 2-D one."""
