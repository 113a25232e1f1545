"""GroupNorm, with what comes before and after it in a U-Net."""
