"""Grouped GEMMs, in which each range of rows has its own weight."""
