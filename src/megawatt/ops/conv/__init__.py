"""Convolutions, with the norm or the sum that follows them."""
