"""The kernels of LoRA and DoRA."""
