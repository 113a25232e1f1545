"""RMSNorm with a gate, as after the recurrence of Gated DeltaNet and Mamba-2."""
