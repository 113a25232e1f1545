"""GEMMs with fused epilogues: matmul, linear and qkv."""
