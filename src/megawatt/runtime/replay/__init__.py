"""Runs what a call launched again, without the Python that worked it out: launch plans, regions and CUDA graphs."""
