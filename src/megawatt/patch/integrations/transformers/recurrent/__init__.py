"""The pattern for the mixers of recurrent layers: Gated DeltaNet, Mamba-2 and short convolutions."""
