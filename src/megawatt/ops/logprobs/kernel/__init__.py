"""The kernels that pass over a chunk of logits."""
