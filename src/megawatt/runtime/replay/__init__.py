"""Replays a call's launches without the Python that chose them: launch plans, regions and CUDA graphs."""
