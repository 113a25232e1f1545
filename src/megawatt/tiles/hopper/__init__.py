"""Gluon building blocks for Hopper: pipelines, TMA and wgmma. They work on Triton 3.6 to 3.9."""
