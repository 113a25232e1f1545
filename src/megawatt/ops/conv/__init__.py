"""Convolutions, fused with the norm or the residual sum that follows them."""
