"""Continuous batching on our engine, behind the manager and the scheduler of transformers."""
