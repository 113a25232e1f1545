"""The denoising loop, with no wait for the card in it."""
