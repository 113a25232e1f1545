"""GroupNorm, fused with the bias, embedding, modulation and activation around it in a U-Net."""
