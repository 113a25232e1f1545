"""The Hopper GEMM, in CUDA C++: Gluon on Triton 3.6 can neither multicast nor make a tile 192 wide."""
