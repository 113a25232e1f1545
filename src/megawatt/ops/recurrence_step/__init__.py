"""One token of the gated delta rule or of Mamba-2, on a state that is updated in place."""
