"""Measurement of error, time, memory and energy, and of the GPU's peak rates."""
