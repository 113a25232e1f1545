"""RMSNorm and LayerNorm, alone or after a residual sum."""
