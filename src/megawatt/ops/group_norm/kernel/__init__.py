"""GroupNorm's forward and backward kernels, for contiguous and channels-last inputs."""
