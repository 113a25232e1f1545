"""Gluon pieces for Hopper. They work on Triton 3.6 to 3.9."""
