"""The denoising loop, which never synchronises with the GPU."""
