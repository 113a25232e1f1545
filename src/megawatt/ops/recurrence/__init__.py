"""Linear attention with a decaying state: the gated delta rule and Mamba-2's SSD, on one set of chunked kernels."""
