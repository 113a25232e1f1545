"""Both directions of GroupNorm, over either memory layout."""
