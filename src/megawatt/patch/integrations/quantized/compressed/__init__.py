"""The checkpoints of compressed-tensors, which run from their packed weights."""
